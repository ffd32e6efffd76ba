"""The one error that robeval raises for bad input, and ways to word it."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


class InputError(ValueError):
    """Something the user gave cannot be used. The message is one line: the cause and the remedy."""


def unknown_name(kind: str, name: str, valid: Iterable[str]) -> InputError:
    names = sorted(valid)
    lowered = {known.lower(): known for known in names}
    nearest = difflib.get_close_matches(name.lower(), lowered, n=1, cutoff=0.4)
    guess = f" Did you mean '{lowered[nearest[0]]}'?" if nearest else ""
    choices = f" Choose from: {', '.join(names)}." if 0 < len(names) <= 24 else ""
    return InputError(f"Unknown {kind} '{name}'.{guess}{choices}")


def look_up(kind: str, name: str, table: Mapping[str, T]) -> T:
    if name not in table:
        raise unknown_name(kind, name, table)
    return table[name]


def summary(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0][:200]}".rstrip(": .")


@contextmanager
def explained(failure: str, remedy: str) -> Iterator[None]:
    """Turn whatever a library or a user's code raises into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{failure} ({summary(error)}). {remedy}") from error
