"""Model references: `pocket`, `SCHEME:NAME`, or a user's `file.py:factory`."""

import importlib
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from robeval.errors import explained, unknown_name
from robeval.noise import forked_generators
from robeval.plugins import import_object, module_names


@contextmanager
def constructing() -> Iterator[None]:
    """Constructors draw from the global generators, and in inference mode would bar gradients."""
    with forked_generators(0), torch.inference_mode(False):
        yield


def load_reference(kind: str, reference: str, folder: str | None = None, **options: Any) -> Any:
    """Call the scheme's loader, which is a module in `folder`, or else the user's factory."""
    scheme, colon, name = reference.partition(":")
    loaders = loaders_in(folder) if folder else {}
    with constructing():
        if (key := scheme + colon) in loaders:
            with explained(f"Cannot load '{reference}'", "Check the name and the files."):
                return importlib.import_module(loaders[key]).load(name, **options)
        if not (colon and _is_code(reference.rpartition(":")[0])):
            raise unknown_name(kind, key, [*loaders, "FILE.py:FACTORY"])
        factory = import_object(reference)
        with explained(f"'{reference}' failed", "It must take no arguments and return a module."):
            return factory()


def loaders_in(folder: str) -> dict[str, str]:
    """Each module by what a reference to it starts with. None is imported, as that is slow."""
    package = f"robeval.models.{folder}"
    return {
        name if name == "pocket" else f"{name.replace('_', '-')}:": f"{package}.{name}"
        for name in module_names(package)
    }


def _is_code(location: str) -> bool:
    package = location.partition(".")[0]
    if location.endswith(".py") or not package.isidentifier():
        return location.endswith(".py")
    local = Path(package).is_dir() or Path(f"{package}.py").is_file()
    return local or importlib.util.find_spec(package) is not None
