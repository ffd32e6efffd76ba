"""Getting a job's units done: here, by a process for each device, or by Slurm."""

import multiprocessing
import os
import sys
import threading
from concurrent.futures import Future, ProcessPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path

import torch

from robeval.errors import InputError, summary
from robeval.evaluation.certification import CertifiedReport
from robeval.evaluation.report import Report
from robeval.hardware import Plan
from robeval.reports.files import publish
from robeval.runs.execution import finish, pending, work
from robeval.runs.job import Job
from robeval.runs.progress import Progress
from robeval.workflows.preparing import Spec, prepare


def launch(job: Job, spec: Spec, folder: Path, progress: bool) -> Report | CertifiedReport | None:
    """None if other shards have yet to finish."""
    if spec.slurm is not None:
        from robeval.workflows.slurm import run_on_slurm

        return run_on_slurm(job, spec, folder)
    job.begin(folder, spec.sharers())
    if spec.workers > 1:
        _share_out(job, spec, progress)
    # After workers, this is what any that died left undone.
    return publish(job.store).report if finish(job, progress, spec.share()) else None


def _devices(spec: Spec, plan: Plan) -> list[str]:
    if plan.device == "cpu" or ":" in (spec.device or ""):
        return [plan.device] * spec.workers
    return [f"cuda:{worker % torch.cuda.device_count()}" for worker in range(spec.workers)]


def _share_out(job: Job, spec: Spec, show_progress: bool) -> None:
    units = pending(job, spec.share())
    devices = _devices(spec, job.plan)[: sum(unit.position is not None for unit in units)]
    torch.cuda.empty_cache()
    with ExitStack() as stack:
        progress = stack.enter_context(Progress(sum(u.work for u in units), show_progress))
        futures: list[Future[None]] = []
        for device in devices:
            # A pool each: when one process of a shared pool dies, the pool ends the others.
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _end_with_parent)
            stack.callback(pool.shutdown, wait=False, cancel_futures=True)
            plan = job.plan.replace(device=device)
            futures.append(pool.submit(_work, spec, job.store.folder, plan))
        while wait(futures, timeout=1).not_done:
            done = sum(unit.work for unit in units if (job.store.folder / unit.file).exists())
            progress.advance(f"{len(devices)} workers", done - progress.n)
    for error in filter(None, (future.exception() for future in futures)):
        if isinstance(error, InputError):
            raise error
        print(f"A worker stopped ({summary(error)}). Its unit goes on here.", file=sys.stderr)


def _end_with_parent() -> None:
    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _work(spec: Spec, folder: Path, plan: Plan) -> None:
    torch.set_num_threads(plan.threads)
    if plan.device != "cpu":
        torch.cuda.set_device(plan.device)  # For users' code that says only `.cuda()`.
    job = prepare(spec, plan)
    job.begin(folder, sharers=None)
    work(job, pending(job, spec.share()), show_progress=False, wait=False)
