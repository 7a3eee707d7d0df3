"""Continuous batching, as in `generate_batch`: a step's sequences lie end to end, and their keys in a paged cache."""

import inspect
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor
from transformers.generation import continuous_batching
from transformers.generation.continuous_batching import continuous_api, initialization, model_runner

from attnfuse.functional import caches, flash_attn_varlen_func, flash_attn_with_kvcache, kvcache
from attnfuse.functional.caches import New, Places, Queries
from attnfuse.functional.settings import Settings
from attnfuse.hf import NAME, keywords
from attnfuse.runtime import eager

# In transformers 5.17 a model takes a prefixed name meanwhile, and its attention function updates the cache.
# Later its layers do, and the function gets the pages as keywords.
_UPDATES = "kwargs" not in inspect.signature(continuous_batching.PagedAttentionCache.update).parameters
PREFIXED = (f"paged|{NAME}",) * _UPDATES
_NAMES = NAME, *PREFIXED
# What `initialization` imports flash-attn by, and a result that says that there is a function for block tables.
_IMPORTS = {
    "lazy_import_paged_flash_attention": (None, flash_attn_with_kvcache),
    "lazy_import_flash_attention": ((None, None, flash_attn_with_kvcache), None),
}
_READ = "cache", "read_index", "write_index", "logits_indices", "logits_processor_args", "max_seqlen_q", "max_seqlen_k"


def _takes_offsets(asks: Callable[..., bool], config: Any = None, *args: Any, **kwargs: Any) -> bool:
    name = kwargs.get("requested_attention_implementation") if config is None else config._attn_implementation
    return name in _NAMES or asks(config, *args, **kwargs)


def _imported(imports: Callable[..., Any], ours: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    return ours if name in _NAMES else imports(name, *args, **kwargs)


def _with_few_keys(compute: Callable[..., Any], stream: Any, model: Any, given: dict[str, Any]) -> Any:
    ends = given["cu_seq_lens_k"]
    with torch.cuda.stream(stream):
        for x in ends.values() if isinstance(ends, dict) else [ends]:
            x.copy_(given["cu_seq_lens_q"])
    return compute(model, given)


def _warm_up(warm_up: Callable[..., Any], runner: Any, model: Any) -> Any:
    """A warm-up sets a full step against the whole cache, for seconds, and drops the result. Only its sizes count."""
    if model.config._attn_implementation in _NAMES:
        runner.compute_batch = partial(_with_few_keys, runner.compute_batch, runner.inputs_and_outputs.compute_stream)
    try:
        return warm_up(runner, model)
    finally:
        vars(runner).pop("compute_batch", None)


@cache
def admit() -> None:
    """Continuous batching gives offsets, block tables and CUDA graphs only to a name with "flash" in it.

    Other libraries read that word too, and refuse names that they do not know. So only its own modules are told.
    """
    for module in (continuous_api, initialization, continuous_batching.cache):
        if hasattr(module, "is_flash_attention_requested"):
            module.is_flash_attention_requested = partial(_takes_offsets, module.is_flash_attention_requested)
    for name in _IMPORTS.keys() & vars(initialization).keys():
        setattr(initialization, name, partial(_imported, getattr(initialization, name), _IMPORTS[name]))
    if _UPDATES:  # later releases keep the warm-up short themselves
        runner: Any = model_runner.ModelRunner
        warm_up = runner.warmup
        runner.warmup = wraps(warm_up)(lambda self, model: _warm_up(warm_up, self, model))


def _window(layer: Any) -> int | None:
    """As the cache has it."""
    kinds, window = getattr(layer.config, "layer_types", None), getattr(layer.config, "sliding_window", None)
    return window if kinds is None or kinds[layer.layer_idx] == "sliding_attention" else None


def _update(layer: Any, k: Tensor, v: Tensor, given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """What a layer does itself in later releases. k and v are [1, heads, tokens, size]."""
    v = torch.nn.functional.pad(v, (0, k.shape[3] - v.shape[3])) if v.shape[3] < k.shape[3] else v  # as the pages are
    pages, kind = given["cache"], "sliding_attention" if _window(layer) else "full_attention"
    for name, old in (("cu_seq_lens_k", "cu_seq_lens_k"), ("max_length_k", "max_seqlen_k")):
        given[name] = given[old][kind] if isinstance(given[old], dict) else given[old]
    given["max_length_q"] = given["max_seqlen_q"]
    if given.get("block_table") is None:
        k, v = pages.update(k, v, layer.layer_idx, given["read_index"], given["write_index"])
        return k.transpose(0, 1)[None], v.transpose(0, 1)[None]
    group, at = pages.layer_index_to_group_indices[layer.layer_idx]
    given["block_table"] = given["block_table"][group]
    for name, held in (("k_cache", pages.key_cache), ("v_cache", pages.value_cache)):
        given[name] = held[at].unflatten(0, (-1, pages.block_size))
    return k, v


def _decode(tensors: list[Tensor], k: Tensor, v: Tensor, settings: Settings, ends: tuple, table: Tensor) -> Any:
    """The sequences that pad a step to the size of its CUDA graph have no tokens, and no pages."""
    places, new = Places(eager.step(torch.diff, ends[1]), table), New(k, v, offsets=ends[0], counted=True)
    return caches.attend(kvcache.CALLED, tensors, settings, places, Queries(ends[0], 1), new)


def attend(
    layer: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **given: Any,
) -> Tensor:
    """Each sequence is causal, as under "flash_attention_2", and no mask is read."""
    size = v.shape[3]
    k, v = _update(layer, k, v, given) if _UPDATES else (k, v)
    ends, table = (given.pop("cu_seq_lens_q"), given.pop("cu_seq_lens_k")), given.pop("block_table", None)
    pages = [given.pop(f"{x}_cache", None) for x in "kv"]
    window = given.get("sliding_window") or _window(layer)
    keywords.check(type(layer), {name: x for name, x in given.items() if name not in (*_READ, "is_causal")})
    for name in ("position_bias", "indices"):
        if given.get(name) is not None:
            raise NotImplementedError(f"attnfuse: continuous batching takes no {name}")
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    settings = Settings(dropout, scaling, True, (window - 1 if window else -1, 0), softcap or 0.0, sinks=s_aux)
    if table is not None:
        return _decode([q, *pages], k, v, settings, ends, table)[None, ..., :size]  # type: ignore[no-any-return]
    longest = given["max_length_q"], given["max_length_k"]
    return flash_attn_varlen_func(q, k, v, *ends, *longest, *settings[:5], s_aux=s_aux)[None, ..., :size]  # type: ignore[no-any-return]
