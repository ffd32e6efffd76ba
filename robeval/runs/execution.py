"""Doing a job's work units, beside any other processes that are at the same folder."""

from dataclasses import asdict
from functools import partial

from robeval.errors import InputError
from robeval.hardware import following
from robeval.runs.job import Job, Unit
from robeval.runs.journal import Journal
from robeval.runs.progress import Progress

Shard = tuple[int, int]
"""Its index from 0, and the number of shards."""


def pending(job: Job, shard: Shard = (0, 1)) -> list[Unit]:
    index, count = shard
    own = (unit for unit in job.units() if unit.position is None or unit.position % count == index)
    return [unit for unit in own if not job.store.has(unit.file)]


def work(job: Job, units: list[Unit], show_progress: bool, wait: bool = True) -> None:
    """Do the units that nobody else is doing, and then, with `wait`, see the others done."""
    job.progress = Progress(sum(unit.work for unit in units), show_progress)
    with job.progress:
        for waiting in (False, True) if wait else (False,):
            for unit in units:
                if not job.store.has(unit.file) and all(map(job.store.has, unit.needs)):
                    _claim(job, unit, waiting)


def finish(job: Job, show_progress: bool, shard: Shard = (0, 1)) -> bool:
    """Whether all is done, or else other shards have yet to finish."""
    work(job, pending(job, shard), show_progress)
    if pending(job):
        return False
    while job.follow_up():
        job.begin(job.store.folder, sharers=None)
        work(job, pending(job), show_progress)
    return True


def _claim(job: Job, unit: Unit, wait: bool) -> None:
    end = job.progress.n + unit.work
    with job.store.claimed(unit.file, wait) as mine:
        if not mine:
            return
        if not job.store.has(unit.file):
            with job.store.claimed("run.json"):
                if not job.manifest.leads_to(job.store.manifest()):
                    raise InputError(f"Another command changed the run in '{job.store.folder}'.")
            job.within_memory(partial(_do, job, unit))
    job.progress.advance("", max(end - job.progress.n, 0))


def _do(job: Job, unit: Unit) -> None:
    journal = Journal(job.store, unit.file, job.example.device, job.resources.save_every)
    with following(job.plan):
        tensors, facts = unit.do(journal)
    costs = {account: asdict(cost) for account, cost in journal.costs.items()}
    job.store.save(unit.file, tensors, facts | costs | {"plan": job.plan.record()})
    journal.discard()
