"""Stands in for the package `flash_attn`, in code that imports it."""

import sys
from importlib import import_module
from importlib.util import find_spec

from attnfuse.functional import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
__version__ = "2.8.3"  # whose signatures these are. Code compares it before it passes a window or a soft cap
flash_attn_interface = sys.modules[__name__]
_PACKAGE, _PARTS = "flash_attn", ("", ".bert_padding", ".layers", ".layers.rotary")


def register_flash_attn() -> bool:
    """Makes `import flash_attn` work where that package is absent, and returns whether that import now gives ours.

    Call it before the code that imports flash-attn. If a real `flash_attn` can be found, even one that fails to load,
    nothing changes.

    The stand-in has the seven functions, also under `flash_attn.flash_attn_interface`, and the modules
    `flash_attn.bert_padding` and `flash_attn.layers.rotary`. Those two are plain PyTorch, and lack `autograd.Function`s
    such as `IndexFirstAxis`. A position beyond the rotary tables raises, or fails a device-side assertion.
    """
    if _PACKAGE not in sys.modules and find_spec(_PACKAGE) is None:
        sys.modules.update({_PACKAGE + part: import_module(__name__ + part) for part in _PARTS})
        sys.modules[f"{_PACKAGE}.flash_attn_interface"] = flash_attn_interface
    return sys.modules.get(_PACKAGE) is flash_attn_interface
