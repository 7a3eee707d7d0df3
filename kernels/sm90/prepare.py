"""The launches of the Gluon kernels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from attnfuse.ir.plan import Plan
from attnfuse.kernels.common import Declined, declining
from attnfuse.kernels.launch import Launch, Operands, Tiling
from attnfuse.kernels.program import INTERPRETED
from attnfuse.kernels.sm90.backward import attnfuse_backward_gluon
from attnfuse.kernels.sm90.forward import attnfuse_flash_gluon
from attnfuse.kernels.sm90.latent import attnfuse_latent_gluon
from attnfuse.kernels.sm90.pipes import tile_layout
from attnfuse.kernels.sm90.tickets import attnfuse_clear
from attnfuse.kernels.static import Static

_REGISTERS = 512  # of a multiprocessor, for each thread of a warpgroup
_INTERPRETED_PROGRAMS = 2
_failed: set[tuple] = set()  # Triton keeps no failure, and each new shape would wait seconds for it again


class _Launch(Launch):
    def _compile(self, *tensors: Any) -> None:
        variant = self.kernel, *self.fixed[-2:]  # its generated function and its `Static`
        if variant in _failed:
            raise Declined
        try:
            with declining():
                super()._compile(*tensors)
        except Declined:
            _failed.add(variant)
            raise


def _for_gluon(tiling: Tiling, layout: Any = None) -> Tiling:
    tiling = tiling._replace(layout=layout or tile_layout(tiling.block[-1], len(tiling.block)))
    return tiling if INTERPRETED else tiling._replace(kind=TensorDescriptor)


def operands(examples: Sequence[Tensor], blocks: Sequence[int], varlen: bool) -> Operands:
    found = Operands(examples, blocks, True, varlen, _for_gluon)
    if not found.tma:
        raise Declined
    return found


def sums(size: int) -> Tiling:
    """Of so many fp32 numbers, in the blocks of `sums.py`."""
    return _for_gluon(Tiling([size // 64, 64], [64, 1], [64, 64], ()), gl.NVMMASharedLayout(0, 32, 2))


def _persistent(
    kernel: Any, tickets: int, fixed: tuple, static: Static, plan: Plan, device: torch.device
) -> tuple[Launch, Callable[[], Tensor | None]]:
    """A launch whose last arguments are `fixed` and `static`, and what gives its counter of tickets for each call."""
    consumers = plan.warps // 4
    at_launch = _REGISTERS // (plan.resident * (consumers + 1)) // 8 * 8
    registers = min((at_launch * (consumers + 1) - 24) // consumers // 8 * 8, 240)
    spare = at_launch * (consumers + 1) - registers * consumers
    static = static.having(tma=True, stages=plan.stages, buffers=plan.buffers, registers=registers, spare=spare)
    on_gpu = device.type == "cuda"
    room = torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else _INTERPRETED_PROGRAMS
    programs = min(tickets, room * plan.resident)
    launch = _Launch(kernel, programs, (*fixed, static), 4, 1, at_launch)
    if not (static.mask.lower or static.mask.upper or static.mask.keep or static.layout.varlen):
        return launch, lambda: None
    clear = Launch(attnfuse_clear, 1, (), 1, 1)

    def counter() -> Tensor:
        fresh = torch.empty(1, dtype=torch.int32, device=device)
        if tickets > programs:
            clear(fresh)
        return fresh

    return launch, counter


flash, backward = (partial(_persistent, kernel) for kernel in (attnfuse_flash_gluon, attnfuse_backward_gluon))


def latent(programs: int, fixed: tuple, static: Static, examples: Sequence[Tensor]) -> Launch:
    """Its copies are of 16 bytes."""
    if static.layout.unit != 8 or any(x.data_ptr() % 16 or x.stride(-1) != 1 or x.shape[-1] % 8 for x in examples):
        raise Declined
    return _Launch(attnfuse_latent_gluon, programs, (*fixed, static), 4, 1, _REGISTERS // 3 // 8 * 8)
