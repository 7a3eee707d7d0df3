"""Defines operators. `Library.define` and `impl` cost half as much for each call as `custom_op`."""

from collections.abc import Callable
from typing import Any

import torch

from attnfuse.runtime.modes import is_direct

library = torch.library.Library("attnfuse", "DEF")
ops = torch.ops.attnfuse
CALL = "Tensor[] tensors, SymInt[] sizes, str call"
_is_included = torch._C._dispatch_tls_is_dispatch_key_included
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch  # its modes, such as `make_fx` can use, are on a stack of their own


def _take_shortcuts(name: str, run: Callable[..., Any], tensors: Callable[..., Any]) -> None:
    """Lets calls of an operator skip the dispatcher where nothing could tell, as that takes as long as a launch."""
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(ops, packet), overload or "default")
    dispatch = operator._op

    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs or torch.is_grad_enabled() or _is_included(_PRE_DISPATCH) or not is_direct(tensors(*args)):
            return dispatch(*args, **kwargs)
        return run(*args)

    operator._op = call


def define(
    name: str,
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    tag: Any = torch.Tag.needs_exact_strides,
    tensors: Callable[..., Any] | None = None,
) -> None:
    """Defines an operator.

    One that compiled code calls often names its `tensors`, and must then return no view of one.
    """
    library.define(name + schema, tags=(tag, torch.Tag.pt2_compliant_tag))
    if tensors:
        _take_shortcuts(name, run, tensors)
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attnfuse::{name}", fake, lib=library)


def define_composite(name: str, schema: str, run: Callable[..., Any], *tags: Any) -> None:
    """Defines an operator that Dynamo sees whole, and that dissolves into others when the graph is traced further."""
    library.define(name + schema, tags=(*tags, torch.Tag.pt2_compliant_tag))
    library.impl(name, run, "CompositeImplicitAutograd")


def differentiable(name: str, formula: Callable[..., Any], save: Callable[..., None] | None = None) -> None:
    torch.library.register_autograd(f"attnfuse::{name}", formula, setup_context=save, lib=library)
