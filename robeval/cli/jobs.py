"""What the commands that start work print, before and after it."""

from pathlib import Path

from robeval.evaluation.certification import CertifiedReport
from robeval.evaluation.report import Report
from robeval.files import user_path
from robeval.reports import terminal, wording
from robeval.runs.job import Job
from robeval.workflows.launching import launch
from robeval.workflows.preparing import Spec, prepare


def announced(spec: Spec) -> tuple[Job, Path]:
    job, console = prepare(spec), terminal.plain_console()
    folder = user_path(spec.out or job.default_folder())
    stored = job.check_folder(folder)
    lines = [*wording.setup(job.manifest.spec, job.plan.record())]
    if spec.set:
        lines.append(("Changed", ", ".join(f"{key}={value}" for key, value in spec.set.items())))
    lines.append(("Run folder", f"{folder}" + (" (resuming)" if stored else "")))
    terminal.print_lines(console, terminal.labelled(lines))
    processes = min(spec.workers * spec.share()[1], len(job.manifest.units))
    forecast = terminal.forecast(job.estimates(), processes, on_cpu=spec.slurm is not None)
    terminal.print_lines(console, terminal.labelled(forecast))
    return job, folder


def carry_out(spec: Spec, dry_run: bool) -> Report | CertifiedReport | None:
    job, folder = announced(spec)
    if dry_run:
        return None
    if report := launch(job, spec, folder, progress=True):
        terminal.show(report, terminal.plain_console())
        print(f"Report: {folder / 'report.html'}")
    else:
        print("This shard is done. The last one to finish writes the report.")
    return report
