"""The circumstances of a launch."""

from dataclasses import dataclass, field

from attnfuse.cost_model.devices import Device
from attnfuse.cost_model.problem import Problem
from attnfuse.ir.plan import BlockSizes


@dataclass(frozen=True)
class Setting:
    blocks: BlockSizes = field(default_factory=BlockSizes)
    cuda_graphs: bool = False
    deterministic: bool = False
    two_passes: bool = False  # the backward must not be the fused one
    splits: int = 0  # of the keys, if the user has pinned them
    gluon: bool | None = None  # whether to take a Gluon kernel where one serves; None leaves it to the prices

    def basis(self, problem: Problem) -> Problem:
        """What a plan is chosen for. A deterministic one must not depend on the rest of the batch."""
        return problem.alone() if self.deterministic else problem

    def cost(self, gpu: float, host: float, device: Device) -> float:
        """The host runs ahead of the GPU, so the slower of the two sets the pace."""
        host *= device.host
        return gpu if self.cuda_graphs else max(gpu, host) + 0.01 * min(gpu, host)


ON_THE_GPU = Setting(cuda_graphs=True)  # prices that leave out the host
