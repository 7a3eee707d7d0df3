"""What a device can do. Times are µs, rates TFLOP/s and bandwidths TB/s."""

from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Device:
    name: str
    multiprocessors: int  # 0 for a CPU
    bandwidth: float
    speed: float  # of one multiprocessor's matrix units, against an H100's, on which the tile rates were measured
    shared_memory: int = 0  # bytes that one program may use
    l2: int = 0
    tma: bool = False
    sdpa: str = "flash"  # what PyTorch's SDPA runs in half precision
    margin: float = 1.03  # how much cheaper a rewrite must look than the graph as it is
    # The host's time for one call, which is all that a small site costs unless CUDA graphs replay it.
    host_pointwise: float = 8.0
    host_matmul: float = 17.0
    host_sdpa: float = 23.0
    host_cudnn_plan: float = 1e5  # once, for a length that cuDNN has not seen
    host_operator: float = 25.0  # dispatch, look-up and allocation of one of ours
    host_launch: float = 12.0
    host_tma: float = 15.0
    launch: float = 3.0  # the GPU's time for an empty kernel
    bf16_gain: float = 1.0  # how many times faster a CPU multiplies large matrices in bf16 than in fp32

    @property
    def is_gpu(self) -> bool:
        return self.multiprocessors > 0


H100 = Device("h100", 132, 3.1, 1.0, 232448, 50 << 20, tma=True, sdpa="cudnn")
TARGETS = {
    "h100": H100,
    "h200": replace(H100, name="h200", bandwidth=4.3),
    "a100": Device("a100", 108, 1.8, 0.42, 166912, 40 << 20, margin=1.2),  # from the data sheet
}


@cache
def _gpu(index: int) -> Device | None:
    import torch

    properties: Any = torch.cuda.get_device_properties(index)
    if properties.major < 8 or torch.version.hip:
        return None
    bandwidth = 0.92 * 2 * properties.memory_clock_rate * properties.memory_bus_width / 8e9
    hopper = properties.major == 9
    like = H100 if hopper else replace(TARGETS["a100"], speed=0.42 if properties.minor == 0 else 0.25)
    return replace(
        like,
        name=properties.name,
        multiprocessors=properties.multi_processor_count,
        bandwidth=bandwidth,
        shared_memory=properties.shared_memory_per_block_optin,
        l2=properties.L2_cache_size,
        sdpa="cudnn" if properties.major in (9, 10) else "flash",
    )


def profile(device: "torch.device") -> Device | None:
    """None for a device on which we can promise nothing."""
    import torch

    if device.type == "cpu":
        threads = torch.get_num_threads()
        # AMX's figure is an estimate. AVX-512's was measured on an AMD EPYC.
        gain = 8.0 if torch.cpu._is_amx_tile_supported() else 3.0 if torch.cpu._is_avx512_bf16_supported() else 1.0
        return Device("cpu", 0, 0.008 * min(threads, 8), 0.05 * threads, launch=2.0, bf16_gain=gain)
    return _gpu(device.index or 0) if device.type == "cuda" else None
