"""run.json: all that decides a run's results, and how one run may grow into another."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field

from robeval import __version__
from robeval.attacks.attack import Knowledge
from robeval.evaluation.findings import Findings
from robeval.evaluation.report import FORMAT
from robeval.hardware import Plan
from robeval.runs.rows import attack_row

# These may grow without undoing any work.
_LISTS, _GROWING = ("attacks", "sigmas"), ("n", "data", "extra", "thorough")


class Manifest(BaseModel):
    format: int = FORMAT
    version: str = __version__
    kind: Literal["run", "certify"] = "run"
    spec: dict[str, Any]
    plan: Plan
    unit_size: int
    units: list[list[int]]
    """The image ids of each work unit."""
    files: dict[int, str] | None
    classes: int
    findings: Findings
    knowledge: dict[str, Knowledge] = Field(default={})
    """What each attack knows of the defense."""
    response: list[float] | None
    """Logits on a probe image, which show a change in users' code that no hash sees."""
    modules: dict[str, Any] | None = None
    """The code and settings of users' modules, for when those logits do not repeat."""
    request: dict[str, Any] | None = None
    """The references that the models were loaded from. Only `robeval verify` follows them."""
    command: str | None = None

    @property
    def ids(self) -> list[int]:
        return [image_id for unit in self.units for image_id in unit]

    def obstacle(self, wanted: "Manifest") -> str | None:
        """Why this run cannot grow into the wanted one, going by its settings."""
        if self.kind != wanted.kind:
            return f"it is from robeval {self.kind}"
        for key in self.spec | wanted.spec:
            stored, new = self.spec.get(key), wanted.spec.get(key)
            if key in _LISTS and by_name(stored).keys() <= by_name(new).keys():
                new = [by_name(new)[name] for name in by_name(stored)]
            if key not in _GROWING and (change := _first_change(stored, new, key)):
                return change
        if not set(self.ids) <= set(wanted.ids):
            remedy = (
                "twice that, four times, and so on" if self.spec["subset"] == "spread" else "more"
            )
            return f"n was {self.spec['n']}, and is now {wanted.spec['n']}; it can be {remedy}"
        return None

    def hidden_change(self, wanted: "Manifest") -> str | None:
        """A sign that the models changed, though their recorded settings did not."""
        # Another release probes otherwise.
        masked = self.findings.masked.keys() ^ wanted.findings.masked.keys()
        if masked and self.version == wanted.version:
            return f"the gradient of '{min(masked)}' has changed"
        # torch's generators give other noise on another kind of device.
        moved = self.findings.random and self.plan.kind != wanted.plan.kind
        if self.response and wanted.response and not moved:
            return None if self.responds_like(wanted) else "its models gave other outputs"
        return None if self.modules is None else _first_change(self.modules, wanted.modules)

    def leads_to(self, later: "Manifest") -> bool:
        """Is `later` this run, grown at most, with each row where it was?"""
        rows = ((list(by_name(m.spec.get(key, []))) for m in (self, later)) for key in _LISTS)
        return all(old == new[: len(old)] for old, new in rows) and not self.obstacle(later)

    def responds_like(self, wanted: "Manifest") -> bool:
        pairs = zip(self.response or [], wanted.response or [], strict=False)
        return all(math.isclose(a, b, rel_tol=1e-3, abs_tol=1e-3) for a, b in pairs)

    def trimmed(self, has_begun: Callable[[str], bool]) -> "Manifest":
        """Without the attacks at the end whose rows have not begun."""
        attacks = list(self.spec.get("attacks", []))
        while attacks and not has_begun(attack_row(len(attacks) - 1)):
            attacks.pop()
        return (
            self.model_copy(update={"spec": self.spec | {"attacks": attacks}})
            if self.kind == "run"
            else self
        )

    def grown(self, wanted: "Manifest") -> "Manifest":
        """The wanted run, with the stored units and rows where they were."""
        spec, old = dict(wanted.spec), set(self.ids)
        for key in spec.keys() & _LISTS:
            spec[key] = list((by_name(self.spec[key]) | by_name(spec[key])).values())
        if self.kind == "run":
            spec["extra"] = sorted({*self.spec["extra"], *spec["extra"]})
            spec["thorough"] |= self.spec["thorough"]
        units = self.units + in_units([i for i in wanted.ids if i not in old], self.unit_size)
        kept = {"plan": self.plan, "unit_size": self.unit_size}
        return wanted.model_copy(update={"spec": spec, "units": units} | kept)


def in_units(ids: Sequence[int], size: int) -> list[list[int]]:
    return [list(ids[start : start + size]) for start in range(0, len(ids), size)]


def _first_change(first: Any, second: Any, key: str = "") -> str | None:
    found = next(differences(first, second, key), None)
    return found and "{} was {:.60}, and is now {:.60}".format(*map(str, found))


def by_name(rows: Any) -> dict[str, Any]:
    return {row["name"]: row for row in rows if isinstance(row, dict)}


def differences(first: Any, second: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The dotted key and both values, wherever two specs differ."""
    if isinstance(first, list) and isinstance(second, list):
        named = by_name(first), by_name(second)
        if list(named[0]) != list(named[1]):
            first, second = map(list, named)
        elif named[0]:
            first, second = named
    if isinstance(first, dict) and isinstance(second, dict):
        # A source is only where a file lay; the hashes beside it say what it held.
        for name in (name for name in first | second if name != "source"):
            yield from differences(first.get(name), second.get(name), f"{key}.{name}".lstrip("."))
    elif first != second:
        yield key, first, second
