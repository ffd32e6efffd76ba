"""Reports that show themselves in a notebook."""

from html import escape
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from robeval.evaluation.certification import CertifiedReport
from robeval.evaluation.report import Report
from robeval.reports import html
from robeval.runs.examples import Example
from robeval.runs.opening import OpenedRun
from robeval.runs.store import Store


class _Displayed(BaseModel):
    _examples: list[Example]

    def _repr_html_(self: Any) -> str:
        # In a frame of its own, so that the page and the notebook keep their styles apart.
        page = escape(html.page(self, self._examples))
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:760px;border:0"></iframe>'

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BaseModel) and dict(self) == dict(other)


class _Report(_Displayed, Report):
    pass


class _CertifiedReport(_Displayed, CertifiedReport):
    pass


def displayed(run: OpenedRun) -> Report | CertifiedReport:
    shown = (_Report if run.results else _CertifiedReport)(**dict(run.report))
    shown._examples = run.examples
    return shown


def load_report(folder: str | Path) -> Report | CertifiedReport:
    """The report of a run folder, finished or not. Nothing that the run names is imported."""
    return displayed(OpenedRun(Store(folder)))
