"""The profiler records no strings, and so not an operator's description. An event inside the call gives its problem."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from attnfuse.rewriter.names import LABEL
from attnfuse.rewriter.spec import loads

is_profiling = torch._C._autograd._profiler_enabled


@lru_cache(maxsize=1024)
def _fields(text: str, q: tuple[int, ...], v: tuple[int, ...], itemsize: int, sizes: tuple[int, ...]) -> tuple | None:
    spec = loads(text)
    return None if spec.record.is_empty(q, v, sizes) else tuple(vars(spec.problem(q, v, itemsize, sizes)).values())


def label(q: Tensor, v: Tensor, sizes: Sequence[int], text: str, backward: bool) -> None:
    if fields := _fields(text, q.shape, v.shape, q.element_size(), tuple(sizes)):
        # Not as keywords: the profiler writes a float among those as "1.", which is no JSON.
        with torch._C._profiler._RecordFunctionFast(LABEL, [q, backward, *fields]):
            pass
