"""`robeval run`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from robeval.cli.options import Assignments, Device


def run(
    spec: Annotated[
        Path | None, Argument(metavar="[SPEC.toml]", help="Settings that the options override.")
    ] = None,
    defense: Annotated[str | None, Option(metavar="NAME|FILE", help="Default: pocket.")] = None,
    classifier: Annotated[str | None, Option(metavar="REF", help="Default: pocket.")] = None,
    data: Annotated[str | None, Option(metavar="REF", help="Default: cifar10-sample.")] = None,
    attacks: Annotated[
        list[str] | None,
        Option("--attack", metavar="NAME|FILE", help="May be repeated. Default: pgd-coarse."),
    ] = None,
    norm: Annotated[str | None, Option(metavar="linf|l2", help="Default: linf.")] = None,
    eps: Annotated[str | None, Option(metavar="RADIUS", help="Default: 8/255; 0.5 for l2.")] = None,
    n: Annotated[int | None, Option("-n", metavar="N", help="Images. Default: up to 512.")] = None,
    subset: Annotated[
        str | None, Option(metavar="NAME", help="first, spread, lee-kim or one-per-class.")
    ] = None,
    clean_n: Annotated[
        int | None, Option(metavar="N", help="Also measure clean accuracy on N images.")
    ] = None,
    image_size: Annotated[
        int | None, Option(metavar="PIXELS", help="Resize and crop image files to this square.")
    ] = None,
    draws: Annotated[int | None, Option(metavar="N", help="Verdict draws. Default: 4.")] = None,
    selection_draws: Annotated[int | None, Option(metavar="N", help="Default: 2.")] = None,
    seed: Annotated[int | None, Option(metavar="S", help="Default: 0.")] = None,
    assignments: Assignments = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The run folder. Default: under robeval-runs/.")
    ] = None,
    device: Device = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check and describe the run only.")] = False,
) -> None:
    """Attack a defended classifier and report its robust accuracy. Repeat a command to resume."""
    options = dict(locals())
    from robeval.reports import terminal
    from robeval.runs.catalog import flattened, parse_assignments, read_toml
    from robeval.runs.evaluate import prepare
    from robeval.runs.spec import RunSpec

    given = {k: v for k, v in options.items() if k in RunSpec.model_fields and v not in (None, [])}
    settings = RunSpec(**(read_toml(spec) if spec else {}) | given)
    settings = settings.replace(set=flattened(settings.set) | parse_assignments(assignments or []))
    prepared = prepare(settings)
    folder = (settings.out or prepared.default_folder()).expanduser()
    console = terminal.plain_console()
    lines = [*terminal.describe(prepared.manifest.spec, prepared.plan.record())]
    if settings.set:
        lines.append("Changed     " + ", ".join(f"{k}={v}" for k, v in settings.set.items()))
    console.print(*lines, f"Run folder  {folder}", sep="\n", soft_wrap=True)
    if not dry_run:
        terminal.show(prepared.execute(folder, show_progress=True), console)
