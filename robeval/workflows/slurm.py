"""A job as a Slurm array, through submitit. Each task is a shard, and resumes when requeued."""

import inspect
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from robeval.errors import InputError, explained, unknown_name
from robeval.evaluation.certification import CertifiedReport
from robeval.evaluation.report import Report
from robeval.reports.files import publish
from robeval.runs.execution import finish, pending
from robeval.runs.job import Job
from robeval.runs.store import SLURM_LOGS, Store
from robeval.workflows.preparing import Spec, prepare

# submitit's own default is five minutes, and three requeues.
_DEFAULTS = {"job_name": "robeval", "time": 240}
_MOST_TIME_OUTS = 1000


class _Task:
    def __call__(self, spec: Spec, folder: Path) -> None:
        job = prepare(spec)
        job.begin(folder)
        if finish(job, False, spec.share()):
            publish(job.store)

    def checkpoint(self, *arguments: Any) -> Any:
        """Having this method makes submitit requeue. The work units are the checkpoint."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, *arguments)


def run_on_slurm(job: Job, spec: Spec, folder: Path) -> Report | CertifiedReport:
    """The plan is left to the first task, as this machine may have no GPU."""
    with explained("Cannot import submitit", "Install robeval[slurm]."):
        import submitit
    known = inspect.signature(submitit.slurm.slurm._make_sbatch_string).parameters
    for key in (options := spec.slurm or {}).keys() - known.keys():
        raise unknown_name("Slurm setting", key, known.keys() - {"command", "folder", "map_count"})
    if not shutil.which("sbatch"):
        raise InputError("There is no sbatch on the PATH. Run on a login node, or use --shard.")
    job.check_folder(folder)
    logs = folder / SLURM_LOGS
    specs = [
        spec.replace(slurm=None, workers=1, shard=f"{index}/{spec.workers}")
        for index in range(spec.workers)
    ]
    with explained("Slurm refused the job", "Check the --slurm settings."):
        executor = submitit.SlurmExecutor(logs, max_num_timeout=_MOST_TIME_OUTS)
        executor.update_parameters(**_DEFAULTS | options)
        tasks = executor.map_array(_Task(), specs, [folder] * len(specs))
    print(
        f"Submitted Slurm job {tasks[0].job_id.partition('_')[0]}. It goes on if you stop this; "
        f"its logs are in {logs}.",
        file=sys.stderr,
    )
    _wait(tasks)
    job.store = Store(folder)
    if job.store.is_run():
        job.adopt(stored := job.store.manifest())
        job.manifest = stored
    if not job.store.is_run() or pending(job):
        raise InputError(f"The Slurm job ended unfinished. See {logs}, then repeat the command.")
    return publish(job.store).report


def _wait(tasks: list[Any]) -> None:
    """By squeue: submitit's own waiting needs an accounting database to see a cancellation."""
    query = ["squeue", "--noheader", "--format=%i", f"--jobs={tasks[0].job_id.partition('_')[0]}"]
    pause = 1.0
    while True:
        answer = subprocess.run(query, capture_output=True, text=True, check=False)
        if not answer.stdout.strip() and (
            not answer.returncode or "Invalid job id" in answer.stderr
        ):
            return
        time.sleep(pause := min(1.1 * pause, 30))
