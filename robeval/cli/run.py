"""`robeval run`."""

from typing import Any

from robeval.cli.options import RUN, DryRun, SpecFile, settings, taking


@taking(RUN)
def run(spec: SpecFile = None, dry_run: DryRun = False, **options: Any) -> None:
    """Attack a defended classifier and report its robust accuracy. Repeat a command to resume."""
    from robeval.cli.jobs import carry_out
    from robeval.runs.spec import RunSpec

    carry_out(RunSpec(**settings(spec, options)), dry_run)
