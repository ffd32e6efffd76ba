"""Immutable, validated settings: the base of stages, attacks and run specs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from robeval.errors import InputError, unknown_name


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
        return type(self)(**{**dict(self), **values})
