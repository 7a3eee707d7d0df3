"""Labels our calls in a profile. The profiler records no strings, so an event inside each call gives its problem."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnfuse.cost_model.describe import problem_of
from attnfuse.ir.call import Call
from attnfuse.ir.operands import shapes
from attnfuse.runtime.names import LABEL


def label(call: Call, tensors: Sequence[Tensor], sizes: Sequence[int], backward: bool) -> None:
    q, _, v = shapes(call, tensors, sizes)
    if not call.attention.is_empty(q.shape, v.shape, sizes):
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            like = torch.empty(q.shape, dtype=q.dtype, device="meta")
        # Not as keywords: the profiler writes a float among those as "1.", which is no JSON.
        with torch._C._profiler._RecordFunctionFast(
            LABEL, [like, backward, *vars(problem_of(call, q, v, sizes)).values()]
        ):
            pass
