"""What a run is asked to do."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveInt, field_validator

from robeval.data.dataset import Subset
from robeval.errors import InputError
from robeval.settings import Settings
from robeval.threat import L2, Linf, Threat, parse_number

DEFAULT_ATTACK = "pgd-coarse"


class Protocol(Settings):
    """Which images are judged, and on how many draws."""

    n: PositiveInt | None = None
    subset: Subset | None = None
    draws: PositiveInt = 4
    selection_draws: PositiveInt = 2
    seed: int = 0
    clean_n: PositiveInt | None = None
    image_size: PositiveInt | None = None


class RunSpec(Protocol):
    """The keys of a SPEC.toml, which are also the options of `robeval run`."""

    description: str = ""
    defense: str = "pocket"
    classifier: str = "pocket"
    data: str = "cifar10-sample"
    attacks: list[str] = Field([DEFAULT_ATTACK], min_length=1)
    norm: Literal["linf", "l2"] = "linf"
    eps: str | float | None = None
    set: dict[str, Any] = Field({})
    out: Path | None = None
    device: str | None = None

    @field_validator("norm", mode="before")
    @classmethod
    def _any_case(cls, norm: Any) -> Any:
        return norm.lower() if isinstance(norm, str) else norm

    def threat(self) -> Threat:
        if self.norm == "l2":
            return L2(0.5 if self.eps is None else parse_number(self.eps))
        if (eps := 8 / 255 if self.eps is None else parse_number(self.eps)) == 1:
            raise InputError("An L-infinity eps of 1 allows any image: did you mean 1/255?")
        return Linf(eps)

    def protocol(self) -> Protocol:
        return Protocol(**{key: getattr(self, key) for key in Protocol.model_fields})
