"""report.html: one file that needs no network."""

import base64
import io
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from PIL import Image
from torch import Tensor

from robeval import __version__
from robeval.data.image_files import as_picture
from robeval.evaluation.certification import CertifiedReport
from robeval.evaluation.report import Report
from robeval.reports import plots, wording
from robeval.runs.examples import Example

_LARGEST_THUMBNAIL = 256


@cache
def templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("robeval.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"wording": wording, "version": __version__}
    environment.filters |= {"percent": "{:.1%}".format, "data_url": _data_url}
    return environment


def _data_url(image: Tensor) -> str:
    picture, file = as_picture(image), io.BytesIO()
    picture.thumbnail((_LARGEST_THUMBNAIL,) * 2, Image.Resampling.LANCZOS)
    picture.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def page(report: Report | CertifiedReport, examples: list[Example]) -> str:
    draw: Any = (
        plots.accuracy_against_cost if isinstance(report, Report) else plots.certified_curves
    )
    svg = draw(report, "svg").decode()
    # matplotlib has escaped the text in it.
    plot = Markup(svg[svg.index("<svg") :].replace(plots.INK, "currentColor"))
    template = templates().get_template(f"{report.kind}.html")
    return template.render(report=report, spec=report.spec, plot=plot, examples=examples)
