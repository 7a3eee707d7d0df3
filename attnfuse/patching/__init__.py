"""Opt-in patching."""

from typing import Any

patch: Any = None
unpatch: Any = None
