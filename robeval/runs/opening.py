"""Opening a run folder. Nothing that the run names is imported."""

from pathlib import Path

from robeval.errors import InputError
from robeval.evaluation.certification import CertifiedReport
from robeval.evaluation.report import Report
from robeval.runs.certification import summarise_certification
from robeval.runs.results import Results
from robeval.runs.store import Store
from robeval.runs.summary import summarise


def open_report(folder: str | Path) -> Report | CertifiedReport:
    """The report of a run folder, derived from as many of its work units as are done."""
    store = Store(folder)
    if (manifest := store.manifest()).kind == "certify":
        return summarise_certification(store, manifest)
    return summarise(Results(store, manifest))


def open_results(folder: str | Path) -> Results:
    store = Store(folder)
    if (manifest := store.manifest()).kind != "run":
        raise InputError(f"'{folder}' holds a certification. Give a folder from robeval run.")
    return Results(store, manifest)
