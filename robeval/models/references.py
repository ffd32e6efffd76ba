"""Model references: `pocket`, `SCHEME:NAME`, or a user's `file.py:factory`."""

import importlib
import importlib.util
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from robeval.errors import explained, unknown_name
from robeval.noise import forked_generators
from robeval.plugins import import_object


@contextmanager
def constructing() -> Iterator[None]:
    """Constructors draw from the global generators, and in inference mode would bar gradients."""
    with forked_generators(0), torch.inference_mode(False):
        yield


def load_reference(kind: str, reference: str, loaders: Mapping[str, str], **options: Any) -> Any:
    """Call the scheme's loader, a `module:function` of this package, or else the user's factory."""
    scheme, colon, name = reference.partition(":")
    with constructing():
        if (key := scheme + colon) in loaders:
            module, function = loaders[key].split(":")
            with explained(f"Cannot load '{reference}'", "Check the name and the files."):
                loader = getattr(importlib.import_module(f"robeval.models.{module}"), function)
                return loader(name, **options)
        if not (colon and _is_code(reference.rpartition(":")[0])):
            raise unknown_name(kind, key, [*loaders, "FILE.py:FACTORY"])
        factory = import_object(reference)
        with explained(f"'{reference}' failed", "It must take no arguments and return a module."):
            return factory()


def _is_code(location: str) -> bool:
    package = location.partition(".")[0]
    if location.endswith(".py") or not package.isidentifier():
        return location.endswith(".py")
    local = Path(package).is_dir() or Path(f"{package}.py").is_file()
    return local or importlib.util.find_spec(package) is not None
