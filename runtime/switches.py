"""Which of SDPA's kernels are switched on, and which of them PyTorch would run."""

from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import _disable_current_modes

from attnfuse.cost_model import profiles
from attnfuse.cost_model.devices import Device
from attnfuse.cost_model.problem import Problem
from attnfuse.cost_model.pytorch import Usage

SWITCHES = {
    "cudnn": torch.backends.cuda.cudnn_sdp_enabled,
    "flash": torch.backends.cuda.flash_sdp_enabled,
    "efficient": torch.backends.cuda.mem_efficient_sdp_enabled,
    "math": torch.backends.cuda.math_sdp_enabled,
}
ALL = frozenset(SWITCHES)
_DTYPES = {2: torch.bfloat16, 4: torch.float32, 8: torch.float64}


def now() -> frozenset[str]:
    return frozenset(kernel for kernel, is_on in SWITCHES.items() if is_on())


@dataclass(frozen=True)
class _Dispatcher:
    """Asks SDPA which kernel it would run.

    It holds all the settings that decide that, so prices are cached under those.
    """

    where: torch.device
    state: tuple

    def __call__(self, problem: Problem, usage: Usage) -> str:
        heads, dtype = problem.items * problem.group, _DTYPES[problem.itemsize]
        kv_heads = heads if usage.repeats else problem.items

        def blank(count: int, rows: int, columns: int, learns: bool = usage.training) -> torch.Tensor:
            return torch.empty(columns, dtype=dtype, device=self.where, requires_grad=learns).expand(1, count, rows, -1)

        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.inference_mode(False):
            found = torch._fused_sdp_choice(
                blank(heads, problem.queries, problem.channels),
                blank(kv_heads, problem.keys, problem.channels),
                blank(kv_heads, problem.keys, problem.value_channels),
                blank(1, problem.queries, problem.keys, False) if usage.mask else None,
                0.5 * problem.dropout,
                usage.causal,
                enable_gqa=kv_heads != heads,
            )
        name = SDPBackend(found).name.lower().removesuffix("_attention")
        return name if name in ALL else "flash"


@lru_cache(maxsize=64)
def _under(device: Device, where: torch.device, on: frozenset[str], settings: tuple | None) -> Device:
    asks = _Dispatcher(where, settings) if settings else None
    return replace(device, sdpa=device.sdpa if "cudnn" in on else "flash", asks=asks)


def live(where: torch.device, on: frozenset[str]) -> Device | None:
    """The profile of a device at hand, for a call that runs with these kernels on.

    PyTorch can be asked only about the present switches, and raises if it has no math kernel to fall back on.
    """
    if (device := profiles.of(where)) is None:
        return None
    steady, asks = torch.are_deterministic_algorithms_enabled(), "math" in on and on == now()
    settings = (*sorted(on), steady, *torch._C._get_sdp_priority_order()) if asks else None
    return _under(device, where, on - {"cudnn"} if steady else on, settings)
