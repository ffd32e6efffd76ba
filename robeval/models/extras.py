"""Importing the libraries that are installed only on request."""

import importlib
from typing import Any

from robeval.errors import InputError, summary


def import_extra(extra: str, other_remedy: str = "Install it again.") -> Any:
    """The library named like `extra`. `other_remedy` is for one that is installed but fails."""
    try:
        return importlib.import_module(extra.replace("-", "_"))
    except ModuleNotFoundError as error:
        raise InputError(
            f"This model needs the '{extra}' extra ({summary(error)}). "
            f'Run `pip install "robeval[{extra}]"`.'
        ) from error
    except ImportError as error:
        raise InputError(f"Cannot import {extra} ({summary(error)}). {other_remedy}") from error
