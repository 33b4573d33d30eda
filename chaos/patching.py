"""Changes the product's code for the length of one run, so that it needs no test switches."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

Patch = AbstractContextManager[Any]


def replaced(owner: object, name: str, replacement: object) -> Patch:
    return patch.object(owner, name, replacement)


def wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> Patch:
    """Patch a function so that `wrapper` is called with the original and then its arguments."""
    original = getattr(owner, name)
    return replaced(owner, name, lambda *given, **named: wrapper(original, *given, **named))
