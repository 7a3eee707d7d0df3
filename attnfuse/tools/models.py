"""Turns the MODEL of the command line into a module and the arguments of one call."""

import importlib
import inspect
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from attnfuse.runtime.waits import waiting
from attnfuse.tools import configs
from attnfuse.tools.errors import ModelError, first_line

GPU_TOKENS = 1024


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Block(nn.Module):
    """A decoder layer with grouped-query attention, written out by hand."""

    def __init__(self, width: int, heads: int, kv_heads: int) -> None:
        super().__init__()
        self.head, self.group = width // heads, heads // kv_heads
        self.norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.q, self.out = nn.Linear(width, width, bias=False), nn.Linear(width, width, bias=False)
        self.kv = nn.Linear(width, 2 * kv_heads * self.head, bias=False)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, x: Tensor, hidden: Tensor) -> Tensor:
        h = self.norm(x)
        q, k, v = (y.unflatten(-1, (-1, self.head)).transpose(1, 2) for y in (self.q(h), *self.kv(h).chunk(2, -1)))
        k, v = (y.repeat_interleave(self.group, 1) for y in (k, v))
        scores = (q @ k.mT * self.head**-0.5).masked_fill(hidden, float("-inf"))
        x = x + self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class Decoder(nn.Module):
    """The built-in model."""

    def __init__(self, width: int, heads: int, layers: int = 2) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Block(width, heads, heads // 4) for _ in range(layers))

    def forward(self, x: Tensor) -> Tensor:
        at = torch.arange(x.shape[1], device=x.device)
        for layer in self.layers:
            x = layer(x, at[None, :] > at[:, None])
        return x


def load(name: str | None, batch: int, tokens: int | None, device: torch.device, dtype: torch.dtype | None) -> Workload:
    """Loads MODEL and its inputs onto `device`.

    `dtype` defaults to bf16 on a GPU and fp32 elsewhere, or to a factory's own.
    """
    torch.manual_seed(0)
    on_gpu = device.type == "cuda"
    if name is not None and is_factory(name):
        found = from_factory(name, find_factory(name))
    else:
        dtype = dtype or (torch.bfloat16 if on_gpu else torch.float32)
        if name is None:
            found = built_in(batch, tokens, on_gpu)
        else:
            found = _from_transformers(name, batch, tokens or (GPU_TOKENS if on_gpu else 256))
    args, kwargs = tree_map_only(
        Tensor, lambda x: x.to(device, dtype if x.is_floating_point() else None), (found.args, found.kwargs)
    )
    return Workload(found.model.to(device, dtype).eval(), args, kwargs)


def built_in(batch: int, tokens: int | None, on_gpu: bool) -> Workload:
    width = 1024 if on_gpu else 256
    return Workload(Decoder(width, 8), (torch.randn(batch, tokens or (4096 if on_gpu else 1024), width),), {})


def is_factory(name: str) -> bool:
    return bool(re.fullmatch(r"[\w.]+:[\w.]+", name)) and not Path(name).exists()


def homes(name: str | None) -> list[Path] | None:
    """Returns the folders that hold the model's files, or None for a factory, which may read any file."""
    if name is None:
        return []
    if is_factory(name):
        return None
    if (path := Path(name)).exists():
        return [path] if path.is_dir() else [path.parent, path.resolve().parent]
    with reading(name):
        from huggingface_hub.constants import HF_HUB_CACHE
    return [Path(HF_HUB_CACHE)]


def find_factory(name: str) -> Any:
    module, _, path = name.partition(":")
    sys.path.insert(0, os.getcwd())
    try:
        factory: Any = importlib.import_module(module)
        for part in path.split("."):
            factory = getattr(factory, part)
    except Exception as error:  # importing runs the user's code
        raise ModelError(f"cannot load the factory {name!r}: {first_line(error)}") from None
    return factory


def from_factory(name: str, factory: Any) -> Workload:
    made = factory() if callable(factory) and not isinstance(factory, nn.Module) else None
    if not (isinstance(made, tuple) and len(made) in (2, 3) and isinstance(made[0], nn.Module)):
        raise ModelError(f"{name} must be a function that returns (model, inputs), with inputs a tensor, tuple or dict")
    model, inputs, *rest = made
    if isinstance(inputs, dict) and not rest:
        return Workload(model, (), inputs)
    return Workload(model, tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), dict(*rest))


@contextmanager
def reading(name: str) -> Iterator[Any]:
    """Yields the transformers module, and turns any error inside the block into a one-line `ModelError`."""
    try:
        import transformers
    except ImportError:
        raise ModelError(
            f"{name!r} is read with transformers: install it, or the extra attnfuse[transformers]"
        ) from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:  # the hub, the file system and the library each have their own
        where = "" if Path(name).exists() else " from a folder or from Hugging Face"
        raise ModelError(f"cannot load the model {name!r}{where}: {configs.cause(error)}") from None


def _from_transformers(name: str, batch: int, tokens: int) -> Workload:
    with reading(name) as transformers, waiting("loading the model, which may have to be downloaded"):
        model = transformers.AutoModel.from_pretrained(name, config=configs.read(name), trust_remote_code=False)
    return with_inputs(model, batch, tokens)


def with_inputs(model: Any, batch: int, tokens: int) -> Workload:
    """Adds random inputs to a transformers model. Text is padded on the right, and no longer than the model allows."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    text, vision = config.get_text_config(), getattr(config, "vision_config", config)
    inputs: dict[str, Any] = {}
    if "input_ids" in takes:
        padding = getattr(getattr(model, "embeddings", None), "padding_idx", None)  # RoBERTa counts positions from it
        tokens = min(tokens, (getattr(text, "max_position_embeddings", None) or tokens + 2) - (2 if padding else 0))
        ids = torch.randint(min(8, text.vocab_size - 1), text.vocab_size, (batch, tokens))
        lengths = torch.linspace(tokens, (tokens + 1) // 2, batch).long()
        inputs |= {"input_ids": ids, "attention_mask": (torch.arange(tokens) < lengths[:, None]).long()}
    if (
        "pixel_values" in takes
        and (size := getattr(vision, "image_size", None))
        and not ("input_ids" in takes and hasattr(config, "image_token_id"))
    ):
        sides = (size, size) if isinstance(size, int) else size
        inputs["pixel_values"] = torch.randn(batch, getattr(vision, "num_channels", 3), *sides)
    if "input_features" in takes and hasattr(config, "max_source_positions"):
        inputs["input_features"] = torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)
    if "input_values" in takes:
        inputs["input_values"] = torch.randn(batch, 320 * tokens)
    if not inputs:
        raise ModelError(f"no inputs are known for {type(model).__name__}; pass module:factory to supply them")
    if "decoder_input_ids" in takes:
        length = min(tokens, getattr(config, "max_target_positions", tokens))
        inputs["decoder_input_ids"] = torch.randint(config.vocab_size, (batch, length))
    return Workload(model, (), inputs | ({"use_cache": False} if "use_cache" in takes else {}))
