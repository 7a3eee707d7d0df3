"""Operators that hide an attention inside one kernel, written out so that lowering can see it."""

from collections.abc import Callable
from typing import Any

SPELLED_OUT: dict[Any, Callable[..., Any]] = {}
