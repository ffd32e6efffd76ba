"""What tells two of a user's modules apart, beyond their weights."""

import inspect
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from torch import nn

from robeval.models.network import LoadedNetwork
from robeval.plugins import definition_digest


def users_modules(networks: list[nn.Module]) -> dict[str, Any]:
    """The hash of each class of theirs, and the plain values that it was built with."""
    digest: Callable[[type], str | None] = cache(definition_digest)
    found: dict[str, Any] = {}
    for module in _not_loaded(nn.ModuleList(networks)):
        if not (kind := type(module)).__module__.startswith(("torch.", "robeval.")):
            given = inspect.signature(kind.__init__).parameters
            found[f"{kind.__name__}-{len(found) + 1}"] = {"code_sha256": digest(kind)} | {
                key: repr(value)
                for key, value in vars(module).items()
                if key.lstrip("_") in given and isinstance(value, int | float | str)
            }
    return found


def _not_loaded(module: nn.Module) -> Iterator[nn.Module]:
    if not isinstance(module, LoadedNetwork):
        yield module
        for child in module.children():
            yield from _not_loaded(child)
