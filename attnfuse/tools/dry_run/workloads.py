"""Builds MODEL and the arguments of one call out of fake tensors."""

import copy
import inspect
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from attnfuse.tools import configs, models
from attnfuse.tools.dry_run.fakes import Fakes, blank, hollow
from attnfuse.tools.errors import ModelError
from attnfuse.tools.models import Workload

_CACHE_KEYWORDS = ("cache", "past_key_values")  # transformers renamed it


@dataclass(frozen=True)
class Request:
    """The flags of `attnfuse explain`. None stands for a flag that was not given."""

    model: str | None = None
    target: str = "h100"
    batch: int | None = None
    tokens: int | None = None
    cache: int | None = None
    train: bool = False
    dtype: torch.dtype | None = None
    attention: str | None = None
    kernel: str = "auto"
    precision: str | None = None
    cuda_graphs: bool = False


def build(request: Request, fakes: Fakes) -> Workload:
    """Builds, out of fake tensors, the workload that `attnfuse compare` would load on a GPU."""
    name, dtype = request.model, request.dtype
    if name is None:
        _refuse(request, "the built-in decoder", "cache", "attention")
        with fakes:
            found, dtype = models.built_in(request.batch or 2, request.tokens, True), dtype or torch.bfloat16
    elif models.is_factory(name):
        _refuse(request, "a factory, which makes its own model and inputs", "batch", "tokens", "cache", "attention")
        found = _from_factory(name, fakes)
    else:
        return _from_config(name, request, fakes)
    with fakes:
        hollow(found.model, dtype)
        args, kwargs = tree_map_only(Tensor, lambda x: blank(x, dtype), (found.args, found.kwargs))
    return Workload(found.model.train(request.train), args, kwargs)


def again(workload: Workload) -> Workload:
    """Returns a copy of the workload that can be run without advancing the original's cache."""
    kwargs = dict(workload.kwargs)
    for keyword in _CACHE_KEYWORDS:
        if isinstance(layers := getattr(kwargs.get(keyword), "layers", None), list):
            kwargs[keyword] = copy.copy(kwargs[keyword])
            kwargs[keyword].layers = list(map(copy.copy, layers))
    return replace(workload, kwargs=kwargs)


def _refuse(request: Request, what: str, *flags: str) -> None:
    for flag in flags:
        if getattr(request, flag) is not None:
            raise ModelError(f"--{flag} does not apply to {what}")


def _from_factory(name: str, fakes: Fakes) -> Workload:
    factory = models.find_factory(name)
    try:
        with fakes:
            found = models.from_factory(name, factory)
        if not fakes.reads:
            return found
    except ModelError:
        raise
    except Exception:
        pass
    fakes.reads = 0
    return models.from_factory(name, factory)  # it needs data, as one does that reads a checkpoint


def _from_config(name: str, request: Request, fakes: Fakes) -> Workload:
    dtype, batch = request.dtype or torch.bfloat16, request.batch or 2
    tokens = request.tokens or (1 if request.cache else models.GPU_TOKENS)
    path = Path(name)
    if not path.exists() and (name.startswith((".", "/")) or path.suffix == ".json"):
        raise ModelError(f"cannot load the model {name!r}: there is no such file or folder")
    if path.is_dir() and not (path / "config.json").exists():
        raise ModelError(f"cannot load the model {name!r}: the folder has no config.json")
    with models.reading(name) as transformers, torch.device("meta"):
        config = configs.read(name) or transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        chosen = {"attn_implementation": request.attention} if request.attention else {}
        model = transformers.AutoModel.from_config(config, dtype=dtype, trust_remote_code=False, **chosen)
    with fakes:
        hollow(model.train(request.train), None)
        inputs = {
            key: blank(x, dtype) if isinstance(x, Tensor) else x
            for key, x in models.with_inputs(model, batch, tokens + (request.cache or 0)).kwargs.items()
        }
        length = inputs["input_ids"].shape[1] if "input_ids" in inputs else None
        if length and (request.tokens or request.cache) and length < tokens + (request.cache or 0):
            raise ModelError(f"{name} takes at most {length} tokens, not {tokens + (request.cache or 0)}")
        if request.cache:
            inputs |= _decode_step(model, batch, request.cache, tokens)
    return Workload(model, (), inputs)


def _decode_step(model: Any, batch: int, cached: int, tokens: int) -> dict[str, Any]:
    """Returns the inputs of a decode step with a static cache, which is the kind that `generate` compiles for."""
    from transformers import StaticCache

    takes = inspect.signature(model.forward).parameters
    keyword = next((name for name in _CACHE_KEYWORDS if name in takes), None)
    decodes = getattr(model.config, "is_decoder", True) or any(getattr(m, "is_causal", False) for m in model.modules())
    if keyword and decodes and "input_ids" in takes and not model.config.is_encoder_decoder:
        past, new = (torch.empty(batch, count, dtype=torch.int64) for count in (cached, tokens))
        cache = StaticCache(config=model.config, max_cache_len=cached + tokens)
        model(input_ids=past, use_cache=True, **{keyword: cache})
        return {"input_ids": new, "use_cache": True, keyword: cache}
    raise ModelError(f"--cache needs a decoder-only language model, which {type(model).__name__} is not")
