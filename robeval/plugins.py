"""Finding users' code: `file.py:name`, `module:name`, decorators and entry points."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import iter_modules
from types import ModuleType
from typing import Any, TypeVar

from robeval.errors import explained, look_up, unknown_name
from robeval.files import existing_file

Factory = TypeVar("Factory", bound=Callable[..., Any])


def module_names(package: str) -> list[str]:
    return [module.name for module in iter_modules(importlib.import_module(package).__path__)]


def import_modules(package: str) -> None:
    """So that a new file in the package is registered without being listed anywhere."""
    for name in module_names(package):
        importlib.import_module(f"{package}.{name}")


def source_digest(reference: str) -> str | None:
    """The hash of the file behind a `file.py:name` reference."""
    location = reference.rpartition(":")[0]
    if not location.endswith(".py"):
        return None
    return hashlib.sha256(existing_file(location).read_bytes()).hexdigest()


def definition_digest(definition: Any) -> str | None:
    """The hash of a user's class or function: of its whole file, unless that is the script."""
    if str(definition.__module__).partition(".")[0] == "robeval":
        return None
    with suppress(OSError, TypeError):
        if definition.__module__ == "__main__":
            return hashlib.sha256(inspect.getsource(definition).encode()).hexdigest()
        return hashlib.sha256(Path(inspect.getfile(definition)).read_bytes()).hexdigest()
    return None


def import_object(reference: str) -> Any:
    location, _, name = reference.rpartition(":")
    with explained(f"Cannot import '{location}'", "Fix it, or check the name."):
        if digest := source_digest(reference):
            module = _import_file(existing_file(location).resolve(), digest)
        else:
            _search_for_imports_in(Path.cwd())
            module = importlib.import_module(location)
    if not hasattr(module, name):
        public = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise unknown_name(f"name in {location}:", name, public)
    return getattr(module, name)


def library_class(module: str, name: str) -> type:
    with explained(f"Cannot import {module}", "Install it."):
        members = vars(importlib.import_module(module)).items()
    return look_up(f"class in {module}:", name, {k: v for k, v in members if isinstance(v, type)})


def _import_file(path: Path, digest: str) -> ModuleType:
    name = f"_robeval_{hashlib.sha256(f'{path}{digest}'.encode()).hexdigest()[:16]}"
    if name not in sys.modules:
        _search_for_imports_in(path.parent)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            # Compiled here, as cached bytecode can miss an edit made within the same second.
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _search_for_imports_in(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


class Registry:
    """Factories by name: registered by decorator, by entry point, or named by a reference."""

    def __init__(self, kind: str, entry_point_group: str) -> None:
        self.kind = kind
        self.entry_point_group = entry_point_group
        self.factories: dict[str, Callable[..., Any]] = {}

    def register(self, name: str) -> Callable[[Factory], Factory]:
        """A decorator that makes a class or function available as `type = "NAME"`."""

        def decorate(factory: Factory) -> Factory:
            self.factories[name] = factory
            return factory

        return decorate

    def names(self) -> list[str]:
        return [*self.factories, *entry_points(group=self.entry_point_group).names]

    def find(self, name: str) -> Callable[..., Any]:
        if name in self.factories:
            return self.factories[name]
        installed = entry_points(group=self.entry_point_group)
        if name not in installed.names and ":" not in name:
            raise unknown_name(self.kind, name, self.names())
        factory: Callable[..., Any] = import_object(name if ":" in name else installed[name].value)
        return factory

    def identify(self, factory: Callable[..., Any]) -> dict[str, str]:
        digest = definition_digest(factory)
        return {"type": self.name_of(factory)} | ({"code_sha256": digest} if digest else {})

    def name_of(self, factory: Callable[..., Any]) -> str:
        names = (name for name, known in self.factories.items() if known is factory)
        return next(names, factory.__qualname__)
