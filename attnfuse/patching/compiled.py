"""Runs a patched module in its graphs, and warns if they do not fuse its attention."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnfuse.patching.frames import Frame, Kind, Settings, call_original, join
from attnfuse.patching.payoff import Payoff, is_weighed
from attnfuse.patching.watch import tensors
from attnfuse.rewriter.report import Site
from attnfuse.runtime.checkpoints import global_hooks, in_backward, may_be_checkpointed, saves_through_hooks


class Compiled:
    def __init__(self, module: nn.Module, path: str, settings: Settings) -> None:
        self._module, self._path, self._settings = module, path, settings
        self._frames: dict[Kind, Frame] = {}
        self._checkpointed_sizes: list[torch.Size] | None = None
        self._warned = False
        self.payoff = Payoff() if is_weighed(settings.parsed) else None

    @property
    def has_run(self) -> bool:
        return bool(self._frames) or self._warned or bool(self.payoff and self.payoff.declines_some)

    @property
    def sites(self) -> list[Site]:
        sites = (site for frame in self._frames.values() for site in frame.sites)
        return [replace(site, module=join(self._path, site.module)) for site in sites]

    def declines(self, args: tuple, kwargs: dict[str, Any]) -> bool:
        if any(isinstance(value, Tensor) and value.is_nested for value in (*args, *kwargs.values())):
            self._warn("it gets nested tensors, as nn.TransformerEncoder makes unless enable_nested_tensor=False")
            return True
        if any(global_hooks()):
            self._warn("there are hooks on all modules, which a graph that was traced without them would skip")
            return True
        if self._module._backward_hooks and not self._module._is_full_backward_hook:
            self._warn("a hook of register_backward_hook would see the gradients of the whole graph")
            return True
        # A checkpoint's recomputation goes the way of its first run.
        if self._settings.needs_second_derivatives and torch.is_grad_enabled() and not in_backward():
            self._warn("a second derivative or a batched backward was asked of it")
            return True
        return False

    def run(self, own: Callable[..., Any] | None, args: tuple, kwargs: dict[str, Any]) -> Any:
        eager = partial(call_original, self._module, own, *args, **kwargs)
        compiled = partial(self._compiled, own, args, kwargs)
        return self.payoff.run((*args, *kwargs.values()), compiled, eager) if self.payoff else compiled()

    def release(self) -> None:
        for frame in self._frames.values():
            frame.release()

    def _compiled(self, own: Callable[..., Any] | None, args: tuple, kwargs: dict[str, Any]) -> Any:
        function = type(self._module).forward if own is None else None
        kind = function, saves_through_hooks() and self._sizes_changed((args, kwargs)), may_be_checkpointed()
        if kind not in self._frames:
            self._frames[kind] = Frame(kind, self._module, self._path, self._settings)
        try:
            result = self._frames[kind].run(self._module, own, args, kwargs)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            raise error.inner_exception from None
        if not self._warned:
            self._check(self._frames[kind])
        return result

    def _check(self, frame: Frame) -> None:
        if not frame.sites:
            self._warn("Dynamo traced no attention in it; TORCH_LOGS=graph_breaks may show why")
        elif frame.is_full:
            self._warn("it was compiled too often; TORCH_LOGS=recompiles shows why")
        elif frame.unfused:
            self._warn(frame.unfused, "unfused")
        elif not any(site.kernel or site.candidates for site in frame.sites):
            self._warn(max(frame.sites, key=lambda site: (site.matched, site._suspicious)).reason, "unfused")

    def _sizes_changed(self, arguments: Any) -> bool:
        """Returns whether the arguments' sizes differ from those of the first checkpointed call.

        A graph for any size would also take the recomputation of a call that ran in a graph for fixed sizes. It saves
        other tensors, which is an error in a checkpoint. So there the two are kept in separate frames.
        """
        sizes = [tensor.shape for tensor in tensors(arguments)]
        self._checkpointed_sizes = self._checkpointed_sizes or sizes
        return sizes != self._checkpointed_sizes

    def _warn(self, why: str, how: str = "uncompiled") -> None:
        self._warned = True
        self._settings.warn_once(f"attnfuse: a patched {type(self._module).__name__} runs its attention {how}: {why}")
