"""Checks on an evaluation, which fail a test with the images at fault and the report's path."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors.torch import load_file

from robeval.attacks.transfer import Transfer
from robeval.errors import InputError
from robeval.evaluation.diagnostics import RIVALS, STAGE_GRADIENT, UNBOUNDED
from robeval.evaluation.report import ImageResult, Report, calls_an_image
from robeval.evaluation.statistics import chance_of_fall, chance_of_fall_in_draws
from robeval.reports import wording
from robeval.runs.manifest import differences
from robeval.runs.store import Store
from robeval.workflows.evaluate import evaluate

BASELINE_FORMAT = 1
_MOST_LISTED = 20
_UPDATE = "To write it, run pytest with --robeval-update."
_MASKING = (STAGE_GRADIENT, "gradient-flow", UNBOUNDED, *RIVALS.values())


@dataclass
class Robustness:
    """The evaluation runs once, when a check first needs it."""

    arguments: Sequence[Any]
    options: dict[str, Any]
    new_folder: Callable[[], Path]
    record: Callable[[str, object], None]
    home: Path
    updating: bool

    def _evaluate(self, folder: Path, **changes: Any) -> Report:
        options: dict[str, Any] = {"progress": False} | self.options | changes | {"out": folder}
        return evaluate(*self.arguments, **options)

    @cached_property
    def folder(self) -> Path:
        return Path(self.options.get("out") or self.new_folder())

    @cached_property
    def report(self) -> Report:
        report = self._evaluate(self.folder)
        robust = report.robust
        figures = {
            "clean": report.clean.accuracy,
            "robust": robust.accuracy,
            "robust_low": robust.interval[0],
            "robust_high": robust.interval[1],
            "images": robust.n,
            "calls_an_image": calls_an_image(report.attacks, robust.n),
            "report": str(self.folder / "report.html"),
            "summary": f"clean {report.clean.accuracy:.1%}, robust {robust.accuracy:.1%} "
            f"({wording.interval(robust.interval)}), {robust.n} images",
        }
        for name, value in figures.items():
            self.record(name, value)
        return report

    def assert_accuracy(self, at_least: float, lower_end: bool = False) -> None:
        """Of the robust accuracy; with `lower_end`, of the lower end of its 95% interval."""
        if not 0 <= at_least <= 1:
            raise InputError(f"at_least is {at_least}. Give a fraction, such as 0.45.")
        robust = self.report.robust
        if (figure := robust.interval[0] if lower_end else robust.accuracy) < at_least:
            title = "The lower end of the robust accuracy" if lower_end else "Robust accuracy"
            flipped = _flipped(self.report.images, [image.clean for image in self.report.images])
            _fail(f"{title} is {figure:.1%}, below {at_least:.1%}.{flipped}", self.folder)

    def assert_cost(self, calls: float, stage: str | None = None) -> None:
        """The attacks' network calls for the mean image, forwards and backwards."""
        known = {name for attack in self.report.attacks for name in attack.cost.forward_calls}
        if stage is not None and stage not in known:
            raise InputError(
                f"No network of a stage '{stage}' was called. Choose from {sorted(known)}."
            )
        if (spent := calls_an_image(self.report.attacks, self.report.robust.n, stage)) > calls:
            _fail(
                f"The attacks took {spent:,.0f} network calls an image, over {calls:,.0f}.",
                self.folder,
            )

    def assert_gradients_not_masked(self) -> None:
        checks = (check for check in self.report.diagnostics if check.name.startswith(_MASKING))
        if faults := [f"{check.name}: {check.detail}" for check in checks if check.passed is False]:
            _fail("\n".join(faults), self.folder)

    def assert_no_regression(self, baseline: str | Path, false_alarm_rate: float = 0.01) -> None:
        """Against a file, whose path starts from the test's folder.

        The baseline's images are replayed first, and then the attack runs. Each is an exact paired
        test at half the false-alarm rate.
        """
        path = self.home / baseline
        if self.updating:
            self._write(path)
            return
        store = Store(path.parent)
        if not store.has(path.name):
            cause = "is damaged" if path.exists() else "does not exist"
            pytest.fail(f"The baseline '{path}' {cause}. {_UPDATE}", pytrace=False)
        tensors, facts = store.read(path.name, ["robust"])
        if facts["format"] > BASELINE_FORMAT:
            pytest.fail(f"The baseline '{path}' is from a newer robeval. Upgrade.", pytrace=False)
        before, folder = tensors["robust"].tolist(), self.new_folder()
        quick = {"attacks": Transfer(source=path, name="replay"), "extra": [], "thorough": False}
        replay = self._evaluate(folder, **quick)
        for key, old, new in differences(facts["protocol"], _protocol(replay)):
            pytest.fail(f"In '{path}', {key} was {old}; it is now {new}. {_UPDATE}", pytrace=False)
        draws, after = replay.robust.draws, _shares(replay)
        # The same images differ only by the defense's noise. Without noise, any fall is real.
        noise = (
            chance_of_fall_in_draws(before, after, draws)
            if replay.random
            else float(sum(after) >= sum(before))
        )
        if noise <= false_alarm_rate / 2:
            _fail_fall("On the baseline's own images", before, replay, folder)
        if chance_of_fall(before, _shares(self.report), draws) <= false_alarm_rate / 2:
            _fail_fall("Under a new attack", before, self.report, self.folder)

    def _write(self, path: Path) -> None:
        shares = torch.tensor(_shares(self.report), dtype=torch.float64)
        tensors = load_file(self.folder / "adversarial.safetensors") | {"robust": shares}
        facts = {"format": BASELINE_FORMAT, "protocol": _protocol(self.report)}
        Store(path.parent).save(path.name, tensors, facts)


def _protocol(report: Report) -> dict[str, Any]:
    """What must stay the same for the figures to be paired."""
    return {key: report.spec[key] for key in ("threat", "n", "subset", "draws", "data")}


def _shares(report: Report) -> list[float]:
    return [image.robust for image in report.images]


def _fail_fall(title: str, before: list[float], report: Report, folder: Path) -> None:
    fall = f"from {sum(before) / len(before):.1%} to {report.robust.accuracy:.1%}"
    _fail(f"{title}, robust accuracy fell {fall}.{_flipped(report.images, before)}", folder)


def _flipped(images: list[ImageResult], before: list[float]) -> str:
    fallen = [(was, image) for was, image in zip(before, images, strict=True) if image.robust < was]
    fallen.sort(key=lambda pair: pair[1].robust - pair[0])
    shown = [f"{i.file or i.id} ({was:.0%} to {i.robust:.0%})" for was, i in fallen[:_MOST_LISTED]]
    more = f", and {len(fallen) - len(shown)} more" if len(fallen) > len(shown) else ""
    return f"\nImages that flipped: {', '.join(shown)}{more}" if shown else ""


def _fail(message: str, folder: Path) -> None:
    pytest.fail(f"{message}\nReport: {folder / 'report.html'}", pytrace=False)
