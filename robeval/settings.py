"""Immutable, validated settings: the base of stages, attacks and run specs."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import to_jsonable_python

from robeval.errors import InputError, explained, unknown_name
from robeval.plugins import definition_digest

S = TypeVar("S", bound="Settings")


@contextmanager
def validating() -> Iterator[None]:
    """Report pydantic's first complaint in one line."""
    try:
        yield
    except ValidationError as error:
        problem = error.errors()[0]
        if isinstance(cause := problem.get("ctx", {}).get("error"), InputError):
            raise cause from cause.__cause__
        key = problem["loc"][0] if problem["loc"] else error.title
        if problem["type"].startswith("missing"):
            raise InputError(f"The setting '{key}' is missing. Give it a value.") from None
        raise InputError(f"Bad value {problem['input']!r} for '{key}': {problem['msg']}.") from None


class Settings(BaseModel):
    """Fields are checked once, on construction; a mistyped key is an error."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        arbitrary_types_allowed=True,
        allow_inf_nan=False,
        defer_build=True,
    )

    def __init__(self, **values: Any) -> None:
        # Keys come first, so that a typo is reported before any model is downloaded.
        for key in values.keys() - type(self).model_fields.keys():
            raise unknown_name("setting", key, type(self).model_fields)
        with validating():
            super().__init__(**values)

    def replace(self, **values: Any) -> Self:
        """A validated copy with some fields changed."""
        return type(self)(**self.values() | values)

    def part(self, kind: type[S]) -> S:
        """The fields that belong to one of its bases."""
        return kind(**{key: getattr(self, key) for key in kind.model_fields})

    def values(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in type(self).model_fields}

    def record(self) -> dict[str, Any]:
        """The fields as JSON values: what a run stores to say what it ran."""
        return {key: described(value) for key, value in self.values().items()}


class Forwarding(Settings):
    """Stands for someone else's code. Settings that it has no field for are that code's."""

    arguments: dict[str, Any] = Field(default={})

    forwarded: ClassVar[tuple[str, ...]] = ()
    """Inherited fields whose names belong to that code too."""

    def __init__(self, **values: Any) -> None:
        if "arguments" not in values:
            foreign = values.keys() - (type(self).model_fields.keys() - set(self.forwarded))
            values["arguments"] = {key: values.pop(key) for key in sorted(foreign)}
        super().__init__(**values)
        check_keys(self.implementation(), self.arguments)

    def implementation(self) -> Callable[..., Any]:
        raise NotImplementedError(f"{type(self).__name__} has no implementation method")

    def offered(self, **values: Any) -> dict[str, Any]:
        """Those of the values that the code has a parameter for."""
        parameters = inspect.signature(self.implementation()).parameters
        return {key: value for key, value in values.items() if key in parameters}


def described(value: Any) -> Any:
    if hasattr(value, "identity"):
        return value.identity()
    return to_jsonable_python(value, fallback=_name_of)


def _name_of(value: Any) -> Any:
    if inspect.isfunction(value) or inspect.isclass(value):
        named = {"function": value.__name__, "code_sha256": definition_digest(value)}
        # A function made by another can differ in these alone.
        bound = inspect.getclosurevars(value).nonlocals if inspect.isfunction(value) else {}
        plain = {k: repr(v) for k, v in bound.items() if isinstance(v, int | float | str | tuple)}
        return named | ({"closure": plain} if plain else {})
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


def check_keys(factory: Callable[..., Any], settings: Mapping[str, Any]) -> None:
    parameters = inspect.signature(factory).parameters
    is_open = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    if not (is_open or (isinstance(factory, type) and issubclass(factory, Settings))):
        for key in settings.keys() - parameters.keys():
            raise unknown_name("setting", key, parameters)


def build(factory: Callable[..., Any], settings: Mapping[str, Any]) -> Any:
    """Call a `Settings` class, or a user's plain class or function, with a file's settings."""
    check_keys(factory, settings)
    with explained(f"Cannot build {factory.__name__}", "Check its settings."):
        return factory(**settings)
