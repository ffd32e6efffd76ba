"""Opening a run folder. Nothing that the run names is imported."""

from functools import cached_property
from pathlib import Path

from robeval.errors import InputError
from robeval.runs.certification import summarise_certification
from robeval.runs.examples import Example, examples
from robeval.runs.results import Results
from robeval.runs.store import Store
from robeval.runs.summary import summarise


class OpenedRun:
    """A run or a certification, derived from as many of its work units as are done."""

    def __init__(self, store: Store) -> None:
        manifest = store.manifest()
        self.results = Results(store, manifest) if manifest.kind == "run" else None
        self.report = (
            summarise(self.results) if self.results else summarise_certification(store, manifest)
        )

    @cached_property
    def examples(self) -> list[Example]:
        return examples(self.results) if self.results else []


def open_results(folder: str | Path) -> Results:
    store = Store(folder)
    if (manifest := store.manifest()).kind != "run":
        raise InputError(f"'{folder}' holds a certification. Give a folder from robeval run.")
    return Results(store, manifest)
