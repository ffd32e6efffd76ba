"""What a run is asked to do, and with what resources."""

import json
import shlex
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    field_validator,
)

from robeval.data.dataset import Subset
from robeval.errors import InputError
from robeval.hardware import Plan, choose_plan
from robeval.limits import LARGEST_SIDE, MOST_CERTIFYING_DRAWS, MOST_DRAWS, MOST_WORKERS
from robeval.runs.catalog import flattened
from robeval.settings import Settings
from robeval.threat import L2, Linf, Threat, parse_number

DEFAULT_ATTACK = "ladder"
Extra = Literal["known-noise", "8-bit"]
Draws = Annotated[int, Field(gt=0, le=MOST_DRAWS)]
Listed = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Sigma = Annotated[float, BeforeValidator(parse_number), Field(gt=0)]
# The option that repeats to give each of these lists.
_OPTIONS = {"attacks": "--attack", "sigmas": "--sigma", "timesteps": "--timestep", "n": "-n"}


class Sample(Settings):
    """Which images, and the seed of all noise."""

    n: PositiveInt | None = None
    subset: Subset | None = None
    seed: int = 0
    image_size: Annotated[int, Field(gt=0, le=LARGEST_SIDE)] | None = None


class Protocol(Sample):
    """How the images are judged."""

    draws: Draws = 4
    selection_draws: Draws = 2
    clean_n: PositiveInt | None = None
    extra: Annotated[list[Extra], Listed] = Field(default=[])
    thorough: bool = False
    fallback: bool = True


class Smoothing(Sample):
    """How the images are certified."""

    sigmas: Annotated[list[Sigma], Listed] = Field(default=[0.25, 0.5, 1.0], min_length=1)
    timesteps: Annotated[list[NonNegativeInt], Listed] = Field(default=[])
    """One for each sigma, in place of the matching ones."""
    draws: int = Field(default=1000, gt=0, le=MOST_CERTIFYING_DRAWS)
    selection_draws: Draws = 100
    alpha: float = Field(default=0.001, gt=0, lt=0.5)


class Resources(Settings):
    """How a process does the work. None of it is part of what a run is."""

    device: str | None = None
    threads: PositiveInt | None = None
    memory: Annotated[ByteSize, Field(ge=2**20)] | None = None
    """The budget for autograd graphs."""
    unit_size: PositiveInt | None = None
    save_every: NonNegativeFloat = 30
    """Seconds between the saves inside a work unit."""

    def plan(self, sharers: int = 1) -> Plan:
        return self.overriding(choose_plan(self.device, sharers))

    def overriding(self, plan: Plan) -> Plan:
        asked = {"threads": self.threads, "memory_bytes": self.memory}
        return plan.replace(**{key: int(value) for key, value in asked.items() if value})


class Launch(Resources):
    """Which processes do the work, and where it goes."""

    out: Path | None = None
    workers: int = Field(default=1, gt=0, le=MOST_WORKERS)
    shard: str | None = None
    slurm: dict[str, Any] | None = None

    @field_validator("shard")
    @classmethod
    def _one_of_several(cls, shard: str | None) -> str | None:
        index, _, count = (part.strip() for part in (shard or "0/1").partition("/"))
        if not (index.isdecimal() and count.isdecimal() and int(index) <= int(count) > 0):
            raise InputError(f"Cannot read the shard '{shard}'. Write it like 2/8.")
        return shard

    def sharers(self) -> int:
        """The processes that share this machine."""
        return 1 if self.slurm is not None else self.workers

    def share(self) -> tuple[int, int]:
        """Shards count from 0 or from 1, as the scheduler likes: n/n is 0/n."""
        index, count = map(int, (self.shard or "0/1").split("/"))
        return index % count, count


class Models(Sample):
    """The defended classifier and the data, by reference."""

    description: str = ""
    defense: str = "pocket"
    classifier: str = "pocket"
    data: str = "cifar10-sample"
    set: Annotated[dict[str, Any], BeforeValidator(flattened)] = Field(default={})

    command_name: ClassVar[str]

    def request(self) -> dict[str, Any]:
        """The settings that differ from their defaults, and bear on the result."""
        ignored = {"description", *Launch.model_fields}
        return self.model_dump(mode="json", exclude=ignored, exclude_defaults=True)

    def command(self) -> str:
        words = ["robeval", self.command_name]
        for key, value in self.request().items():
            option = _OPTIONS.get(key, f"--{key.replace('_', '-')}")
            if isinstance(value, bool):
                words.append(option if value else option.replace("--", "--no-"))
                continue
            if key == "set":
                value = [f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in value.items()]
            for item in value if isinstance(value, list) else [value]:
                words += [option, str(item)]
        return shlex.join(words)


class RunSpec(Protocol, Models, Launch):
    """The keys of a SPEC.toml, which are also the options of `robeval run`."""

    attacks: Annotated[list[str], Listed] = Field(default=[DEFAULT_ATTACK], min_length=1)
    norm: Literal["linf", "l2"] = "linf"
    eps: str | float | None = None

    command_name = "run"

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


class CertifySpec(Smoothing, Models, Launch):
    """The same for `robeval certify`."""

    command_name = "certify"
