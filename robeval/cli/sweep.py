"""`robeval sweep`."""

from typing import Any

from robeval.cli.options import RUN, DryRun, SpecFile, option, settings, taking

GRID = {"vary": option(list[str], "KEY=A,B,...", "A key and its values. May be repeated.")}


@taking(GRID, RUN)
def sweep(spec: SpecFile = None, dry_run: DryRun = False, **options: Any) -> None:
    """Run every point of a grid, and write one table and one figure. Repeat a command to resume."""
    from robeval.cli.jobs import announced
    from robeval.reports import tables, terminal
    from robeval.reports.sweep import check_sweep_folder, write_sweep
    from robeval.runs.catalog import flattened
    from robeval.runs.spec import RunSpec
    from robeval.workflows.launching import launch
    from robeval.workflows.sweep import parse_grid, points, sweep_folder

    variations = parse_grid(options.pop("vary") or [])
    given = settings(spec, options)
    grid = flattened(given.pop("sweep", {})) | variations
    base, finished = RunSpec(**given), []
    grid_points = points(base, grid)
    check_sweep_folder(sweep_folder(base, grid))
    for number, point in enumerate(grid_points, 1):
        labels = ", ".join(f"{key}={label}" for key, label in point.labels.items())
        print(f"\nPoint {number} of {len(grid_points)}: {labels}")
        job, folder = announced(point.spec)
        if not dry_run and launch(job, point.spec, folder, progress=True):
            finished.append((point.labels, folder))
    if len(finished) == len(grid_points):
        titles, *rows = tables.as_text(write_sweep(finished, folder := sweep_folder(base, grid)))
        terminal.print_table(terminal.plain_console(), titles, rows)
        print(f"Wrote sweep.csv, sweep.md and sweep.png to {folder}")
    elif not dry_run:
        print("This shard is done. Once all are, repeat the command for the table.")
