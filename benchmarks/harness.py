"""Run `robeval run ...`, and give its time inside and outside the models, and its memory."""

import os
import sys
import time

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import resource

from robeval.cli import app, jobs
from robeval.gradients.pipeline import Pipeline
from robeval.runs import examples

spent = {"pipelines": 0.0, "work": 0.0, "preparing": 0.0}


def timed(owner, name, account):
    function = getattr(owner, name)

    def wrapper(*arguments, **options):
        before, started = spent[account], time.perf_counter()
        try:
            return function(*arguments, **options)
        finally:
            # Not added, since these may call each other.
            spent[account] = before + time.perf_counter() - started

    setattr(owner, name, wrapper)


if __name__ == "__main__":
    for method in ("slope", "shared_outputs", "draw_outputs"):
        timed(Pipeline, method, "pipelines")
    timed(examples, "stage_outputs", "pipelines")
    timed(jobs, "announced", "preparing")
    timed(jobs, "launch", "work")
    app(["run", *sys.argv[1:]], standalone_mode=False)
    print(f"Loading, probing and estimating: {spent['preparing']:.1f} s")
    print(f"The run: {spent['work']:.1f} s, of which {spent['pipelines']:.1f} s in the models")
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")
