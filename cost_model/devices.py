"""What a device can do. Times are µs, rates TFLOP/s and bandwidths TB/s."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from attnfuse.cost_model.problem import Problem
from attnfuse.ir.plan import Pins

# The H100 on which the rates in `tiles.py` and `pytorch.py` and the host's times below were measured.
MULTIPROCESSORS, _MATMUL, _HOST = 132, 800.0, 15.5
ON_THE_GPU = Pins(cuda_graphs=True, shares=1)  # the plans whose times profiles hold. They leave out the host


class Facts(NamedTuple):
    """What a profile says of its GPU."""

    name: str
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_memory: int  # bytes that one program may use
    l2: int
    sdpa: str  # what PyTorch's SDPA runs in half precision: "cudnn" or "flash"
    bandwidth: float
    matmul: float  # of a large product in bf16
    host: float = _HOST  # for one small eager product


class Timing(NamedTuple):
    """The GPU's time for one problem. The family that it is filed under says what ran."""

    problem: Problem
    mask: int  # elements of the dense mask that SDPA was given
    time: float


@dataclass(frozen=True, eq=False)
class Calibration:
    facts: Facts
    timings: Mapping[str, Sequence[Timing]] = field(repr=False)
    digest: str = ""
    lender: "Calibration | None" = None  # has the timings of the families that this one lacks


@dataclass(frozen=True)
class Device:
    name: str
    multiprocessors: int  # 0 for a CPU
    bandwidth: float
    speed: float  # of one multiprocessor's matrix units, against an H100's
    shared_memory: int = 0
    l2: int = 0
    capability: int = 0
    sdpa: str = "flash"
    host: float = 1.0  # how many times slower the host is than the one that the times below are of
    launch: float = 3.0  # the GPU's time for an empty kernel
    bf16_gain: float = 1.0  # how many times faster a CPU multiplies large matrices in bf16 than in fp32
    estimated: bool = False  # nothing was timed on this kind of GPU
    calibration: Calibration | None = None
    portable_only: bool = False  # as in Triton's interpreter
    asks: Callable[..., str] | None = None  # on a device at hand: the kernel that SDPA picks for a problem and a usage

    @staticmethod
    def of(facts: Facts, calibration: Calibration | None = None) -> "Device":
        """`calibration` may be that of a similar GPU."""
        return Device(
            facts.name,
            facts.multiprocessors,
            facts.bandwidth,
            facts.matmul / facts.multiprocessors / (_MATMUL / MULTIPROCESSORS),
            facts.shared_memory,
            facts.l2,
            facts.capability,
            facts.sdpa,
            facts.host / _HOST,
            estimated=calibration is None or calibration.facts != facts,
            calibration=calibration,
        )

    @property
    def is_gpu(self) -> bool:
        return self.multiprocessors > 0

    @property
    def has_wgmma(self) -> bool:
        """Hopper's products, which PyTorch's older kernels leave unused. It also has the copy engine."""
        return self.capability // 10 == 9

    @property
    def tensor_memory(self) -> bool:
        """Blackwell's for data centres, where products of 64 rows or more are summed."""
        return self.capability // 10 in (10, 11)

    def pace(self, gpu: float, host: float, pins: Pins) -> float:
        """What ranks our own plans. The host mostly runs ahead, or is replayed, so its time only breaks ties."""
        return gpu if pins.cuda_graphs else gpu + 0.03 * host * self.host

    @property
    def follow(self) -> float:
        """The time of an empty kernel that is queued behind another."""
        return self.launch / 2 if self.is_gpu else self.launch

    @property
    def margin(self) -> float:
        """How much cheaper our kernels must look than the graph as it is, where no trial says."""
        return 1.2 if self.estimated else 1.04


class Host:
    """The host's time for one call, which is all that a small site costs unless CUDA graphs replay it."""

    POINTWISE = 8.0
    MATMUL = 17.0
    SDPA = 23.0
    CUDNN_PLAN = 1e5  # once, for a length that cuDNN has not seen
    OPERATOR = 14.0  # dispatch, look-up and allocation of one of ours
    LAUNCH = 7.0
    TMA = 4.0
    PASSING_ON = 2.0  # a call of our SDPA function to PyTorch's
    # What that function's backward adds. It is fitted to calls that ran alone, where autograd's thread wakes up cold.
    STANDING_IN_BACKWARD = 600.0
    BUSY = 1.4  # times as long as all these, on a shared host. That function must not lose there either


def matmul_estimate(capability: int, multiprocessors: int) -> float:
    """From the data sheets of the H100, the A100 and the consumer cards."""
    speed = 1.0 if capability // 10 in (9, 10) else 0.42 if capability == 80 else 0.25
    return speed * multiprocessors * _MATMUL / MULTIPROCESSORS
