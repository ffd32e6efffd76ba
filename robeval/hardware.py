"""The plan: how a run uses this machine. Under one plan, a CPU's results repeat bit for bit."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import psutil
import torch
from pydantic import PositiveInt

from robeval.errors import InputError, explained
from robeval.settings import Settings

Precision = Literal["float32", "tf32", "bfloat16"]

# Temporaries and fragmentation come on top of the graphs that the budget pays for.
_SHARE_OF_FREE_MEMORY = 0.6
_MEMORY_GRAIN = 2**28
_REFUSALS = ("can't allocate memory", "out of memory", "_ALLOC_FAILED")


class Plan(Settings):
    device: str
    threads: PositiveInt
    attack_precision: Precision
    """The denoiser's precision in attack gradients. Verdicts use the defense's own."""
    memory_bytes: PositiveInt
    """The budget for autograd graphs. Batch sizes follow from it."""

    @property
    def kind(self) -> str:
        return self.device.partition(":")[0]


def choose_plan(device: str | torch.device | None = None, sharers: int = 1) -> Plan:
    """For one of `sharers` processes on this machine."""
    chosen = usable_device(device)
    budget = int(_SHARE_OF_FREE_MEMORY * _own_memory(chosen, sharers))
    return Plan(
        device=str(chosen),
        threads=max(torch.get_num_threads() // sharers, 1),
        attack_precision="bfloat16" if _has_bfloat16(chosen) else "float32",
        memory_bytes=max(budget // _MEMORY_GRAIN, 1) * _MEMORY_GRAIN,
    )


def _own_memory(device: torch.device, sharers: int) -> int:
    devices = torch.cuda.device_count() if device.type == "cuda" else 1
    return free_memory(device) // math.ceil(sharers / devices)


def can_follow(plan: Plan, own: Plan, sharers: int) -> bool:
    """Whether a process that would choose the plan `own` can keep to a stored one."""
    device = torch.device(own.device)
    return (
        plan.kind == device.type
        and plan.memory_bytes <= _own_memory(device, sharers)
        and plan.threads <= own.threads
        and plan.attack_precision in ("float32", own.attack_precision)
    )


def is_out_of_memory(error: BaseException | None) -> bool:
    """Also behind an error that explains it."""
    if error is None:
        return False
    refused = isinstance(error, RuntimeError) and any(text in str(error) for text in _REFUSALS)
    direct = refused or isinstance(error, torch.OutOfMemoryError | MemoryError)
    return direct or is_out_of_memory(error.__cause__)


def usable_device(name: str | torch.device | None) -> torch.device:
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    with explained(f"Cannot use the device '{name}'", "Choose cpu, cuda or cuda:N."):
        device = torch.empty(0, device=name).device
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"The device '{name}' is not supported. Choose cpu, cuda or cuda:N.")
    return device


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return min([int(psutil.virtual_memory().available), *_control_group_limits()])


def _control_group_limits() -> Iterator[int]:
    """Containers and Slurm jobs get less memory than the machine shows."""
    membership = Path("/proc/self/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else []:
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for folder in (group, *group.parents):
            for name in (f"{folder}/memory.max", f"memory/{folder}/memory.limit_in_bytes"):
                file = Path("/sys/fs/cgroup", name)
                if file.exists() and (limit := file.read_text().strip()).isdigit():
                    yield int(limit) - psutil.Process().memory_info().rss


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.cpu._is_avx512_bf16_supported()


@contextmanager
def following(plan: Plan) -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(plan.threads)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def arithmetic(precision: Precision) -> Iterator[None]:
    """Repeatable CUDA kernels, and TF32 only where it was asked for: cuDNN's default is on."""
    matmul = torch.backends.cuda.matmul
    before, matmul.allow_tf32 = matmul.allow_tf32, precision == "tf32"
    try:
        with torch.backends.cudnn.flags(
            enabled=True, benchmark=False, deterministic=True, allow_tf32=precision == "tf32"
        ):
            yield
    finally:
        matmul.allow_tf32 = before
