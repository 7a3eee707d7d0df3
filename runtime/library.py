"""Defines operators. `Library.define` and `impl` cost half as much for each call as `custom_op`."""

from collections.abc import Callable
from typing import Any

import torch

library = torch.library.Library("attnfuse", "DEF")
ops = torch.ops.attnfuse
CALL = "Tensor[] tensors, SymInt[] sizes, str call"


def define(
    name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any], tag: Any = torch.Tag.needs_exact_strides
) -> None:
    library.define(name + schema, tags=(tag, torch.Tag.pt2_compliant_tag))
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attnfuse::{name}", fake, lib=library)


def define_composite(name: str, schema: str, run: Callable[..., Any], *tags: Any) -> None:
    """An operator that Dynamo sees whole, and that dissolves when the graph is traced further."""
    library.define(name + schema, tags=(*tags, torch.Tag.pt2_compliant_tag))
    library.impl(name, run, "CompositeImplicitAutograd")


def differentiable(name: str, formula: Callable[..., Any], save: Callable[..., None] | None = None) -> None:
    torch.library.register_autograd(f"attnfuse::{name}", formula, setup_context=save, lib=library)
