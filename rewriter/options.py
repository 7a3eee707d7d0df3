"""The options of the public interface, checked once."""

import difflib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from attnfuse.cost_model import profiles
from attnfuse.cost_model.devices import Device
from attnfuse.ir.plan import BlockSizes
from attnfuse.rewriter.globs import Globs

KERNELS = ("auto", "triton", "flash", "split_kv", "packed_qkv", "mla", "sparse", "sdpa", "reference")
BLOCKS = (16, 32, 64, 128, 256)


class OptionError(ValueError):
    """What the user asked for cannot be done. Unlike an internal error, it is never turned into a warning."""


@dataclass(frozen=True)
class Options:
    kernel: str = "auto"
    then: str | Callable[..., Any] = "inductor"
    target: Device | None = None
    strict: bool = False
    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
    block_sizes: BlockSizes = field(default_factory=BlockSizes)
    deterministic: bool = False
    precision: str | None = None
    inductor: Mapping[str, Any] = field(default_factory=dict)

    @property
    def globs(self) -> Globs:
        return Globs(self.include, self.exclude)

    def allows(self, module: str) -> bool:
        """Whether a site in the module of this path may be touched."""
        return self.globs.allows(module)

    def resolved(self, verdicts: Mapping[str, bool]) -> "Resolved":
        given: dict[str, Any] = {**vars(self), "verdicts": verdicts}
        return Resolved(**given)


@dataclass(frozen=True)
class Resolved(Options):
    """Options that also hold, for each module path of one model, whether the globs allow it."""

    verdicts: Mapping[str, bool] = field(default_factory=dict)

    def allows(self, module: str) -> bool:
        return self.verdicts[module] if module in self.verdicts else super().allows(module)


_OURS = [option.name for option in fields(Options) if option.name != "inductor"]


def _nearest(word: object, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(word), list(known), 1)
    return f"; did you mean {close[0]!r}?" if close else ""


def _one_of(name: str, value: object, known: Iterable[Any]) -> None:
    if not any(type(value) is type(option) and value == option for option in known):
        hint = _nearest(value, map(str, known)) if isinstance(value, str) else ""
        raise OptionError(f"attnfuse: {name} must be one of {', '.join(map(repr, known))}, not {value!r}{hint}")


def _globs(name: str, value: object) -> tuple[str, ...]:
    globs = tuple(value) if isinstance(value, list | tuple | set | frozenset) else (value,)
    if not all(isinstance(glob, str) for glob in globs):
        raise OptionError(f"attnfuse: {name} must be a glob on module paths, or a list of them, not {value!r}")
    return globs


def _target(value: object) -> Device:
    if not isinstance(value, str | os.PathLike):
        raise OptionError(f"attnfuse: target must be a GPU's name or a profile's path, not {value!r}")
    try:
        return profiles.target(value)
    except profiles.ProfileError as error:
        raise OptionError(f"attnfuse: {error}{_nearest(value, profiles.TARGETS)}") from None


def _block_sizes(value: object) -> BlockSizes:
    if not isinstance(value, Mapping):
        raise OptionError(f"attnfuse: block_sizes must be a dict such as {{'block_q': 64}}, not {value!r}")
    for name, size in value.items():
        _one_of("a key of block_sizes", name, [size.name for size in fields(BlockSizes)])
        if size is not None:
            _one_of(name, size, BLOCKS)
    return BlockSizes(**value)


def _inductor(given: Mapping[str, Any]) -> dict[str, Any]:
    if not given:
        return {}
    import torch
    from torch._inductor import config

    known = config.get_config_copy()
    for key in given:
        if str(key).replace("-", "_") not in known:
            hint = _nearest(key, _OURS) or _nearest(key, known)
            raise OptionError(f"attnfuse: neither attnfuse nor Inductor has an option {key!r}{hint}")
    try:
        return dict(torch._TorchCompileInductorWrapper(None, dict(given), None).config)
    except RuntimeError as error:
        raise OptionError(f"attnfuse: {error}") from None


def parse(given: Mapping[str, Any], pricing_only: bool = False) -> Options:
    ours = {key: value for key, value in given.items() if key in _OURS and value is not None}
    inductor = _inductor({key: value for key, value in given.items() if key not in _OURS})
    for name, known in (
        ("kernel", KERNELS),
        ("strict", (False, True)),
        ("deterministic", (False, True)),
        ("precision", (None, "fp8")),
    ):
        if name in ours:
            _one_of(name, ours[name], known)
    if "target" in ours and not pricing_only:
        raise OptionError("attnfuse: target is an option of explain only; a compiled model runs on its own device")
    if "target" in ours:
        ours["target"] = _target(ours["target"])
    ours |= {name: _globs(name, ours[name]) for name in ("include", "exclude") if name in ours}
    if "block_sizes" in ours:
        ours["block_sizes"] = _block_sizes(ours["block_sizes"])
        if ours.get("kernel") in ("sdpa", "reference") and (given_sizes := ours["block_sizes"].pinned()):
            tiled = "'auto', 'triton', 'flash', 'split_kv', 'packed_qkv', 'mla' or 'sparse'"
            raise OptionError(
                f"attnfuse: kernel={ours['kernel']!r} does not use {', '.join(given_sizes)}; {tiled} would"
            )
    then = ours.get("then", "inductor")
    if then != "inductor" and not callable(then):
        import torch

        backends = [name for name in torch._dynamo.list_backends(exclude_tags=()) if name != "attnfuse"]
        if then not in backends:
            raise OptionError(f"attnfuse: then must be a backend or its name, not {then!r}{_nearest(then, backends)}")
    return Options(**ours, inductor=inductor)
