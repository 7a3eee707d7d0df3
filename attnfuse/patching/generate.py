"""Keeps a patched model fused where transformers' `generate` compiles its decode step, which passes over the patch."""

import copy
import sys
from functools import cache, wraps
from typing import Any

from attnfuse.patching.forward import Forward, Stage


def _backend(model: Any) -> Any:
    forwards = (x for x in map(Forward.of, model.modules()) if x and x.stage is not Stage.OFF)
    records = dict.fromkeys(x.patch() for x in forwards if x.patch)
    return next(filter(None, (x.backend_for(model, model.get_decoder()) for x in records if x)), None)


@cache
def _wrap(base: Any) -> None:
    compiled_call = base.get_compiled_call

    @wraps(compiled_call)
    def fused_call(self: Any, compile_config: Any) -> Any:
        config = compile_config or self._default_compile_config()
        if config.backend == "inductor" and (backend := _backend(self)):
            compile_config = copy.copy(config)
            compile_config.backend = backend
        return compiled_call(self, compile_config)

    base.get_compiled_call = fused_call


def follow() -> None:
    """Wraps `PreTrainedModel.get_compiled_call`, once.

    Each patch calls this, when a transformers model has loaded that class.
    """
    if module := sys.modules.get("transformers.modeling_utils"):
        _wrap(module.PreTrainedModel)
