"""The transformers interface."""

from typing import Any

register_transformers: Any = None
