"""`robeval inspect`."""

from typing import Any

from robeval.cli.options import MODELS, SAMPLE, THREAT, DryRun, SpecFile, option, settings, taking

OWN = {
    "features": option(str, "REF", "The feature network. Default: torchvision:vgg19."),
    "attacks": option(list[str], "NAME|FILE", "Default: pgd-blind.", "--attack"),
}
DEFAULTS: dict[str, Any] = {"attacks": ["pgd-blind"], "draws": 1, "selection_draws": 1}


@taking(MODELS, THREAT, OWN, SAMPLE)
def inspect(spec: SpecFile = None, dry_run: DryRun = False, **options: Any) -> None:
    """Measure what each stage does to adversarial images, and whether SR acts as a projection."""
    from robeval.cli.jobs import announced
    from robeval.evaluation.inspection import convolutions
    from robeval.models.classifier import load_classifier
    from robeval.reports import inspection, terminal
    from robeval.runs.spec import RunSpec
    from robeval.workflows.inspection import inspect_run
    from robeval.workflows.launching import launch

    given = DEFAULTS | settings(spec, options)
    reference = str(given.pop("features", "torchvision:vgg19"))
    run, features = RunSpec(**given), load_classifier(reference)
    convolutions(features)
    job, folder = announced(run)
    if dry_run or not launch(job, run, folder, progress=True):
        return
    found = inspect_run(job, features)
    job.store.write_text("inspection.json", found.model_dump_json(indent=1))
    job.store.write("inspection.png", [inspection.figure(found)])
    tables = [
        inspection.stage_rows(found),
        found.premises and inspection.premise_rows(found.premises),
    ]
    for titles, *rows in filter(None, tables):
        terminal.print_table(terminal.plain_console(), titles, rows)
    print(f"Wrote inspection.json and inspection.png to {folder}")
