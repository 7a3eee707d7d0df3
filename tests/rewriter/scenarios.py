"""The scenarios for each count of ranks, and the groups of processes that run them."""

from typing import NamedTuple

import pytest

from tests.rewriter import ranks, ranks_in_half, ranks_of_models
from tests.support import GPU

BY_RANKS = {
    1: ranks_in_half.OF_ONE | ranks_of_models.OF_ONE,
    2: ranks_in_half.OF_TWO | ranks.OF_TWO | ranks_of_models.OF_TWO,
    4: ranks_in_half.OF_FOUR | ranks.OF_FOUR | ranks_of_models.OF_FOUR,
}
# Another goes the same way, or they are for a GPU. With none, they run only under --thorough.
REPEATS = {*ranks_in_half.OF_TWO, *ranks_in_half.OF_FOUR, *BY_RANKS[1]}
REPEATS |= {"heads_sdpa", "replicated", "batch", "broadcast_bias", "head_numbers_sdpa", "mesh_of_two_dimensions"}
REPEATS |= {"dynamic_length", "lengths_with_one_first_part", "tensor_parallel_local", "ddp", "context_patched", "ring"}
REPEATS |= {
    "beside_batches",
    "model_of_four",
    "model_compiled_for_another_mesh",
    "model_in_plain_order",
    "model_that_checkpoints",
    "model_compiled_by_queries",
}
# They go by the CPU's prices, or spend their time in Dynamo, which is the same for every device.
NOT_FOR_A_GPU = {"heads_auto", "sequence_auto", "ranks_with_other_prices", "lengths_with_one_first_part"}
NOT_FOR_A_GPU |= {"replicated_bias", "head_numbers_sdpa"}  # there SDPA is not trusted with rows that a bias may empty
NOT_FOR_A_GPU |= {"lengths_in_turn", "dynamic_length", "model_compiled_by_queries", "model_compiled_for_another_mesh"}


class Group(NamedTuple):
    backend: str
    ranks: int
    names: list[str]


def groups():
    """Starting ranks is dear on a CPU. On a GPU compiling is, and there are cores to spare."""
    for count, label, parts in ((2, "two", 5), (4, "four", 2), (1, "one", 1)):
        names = [name for name in BY_RANKS[count] if not (GPU and name in NOT_FOR_A_GPU)]
        if GPU:
            backend = "gloo" if count > 1 else "nccl"
            for at in range(parts):
                yield pytest.param(Group(backend, count, names[at::parts]), id=f"{label}-{backend}-{at}")
            continue
        if first := [name for name in names if name not in REPEATS]:
            yield pytest.param(Group("gloo", count, first), id=label)
        rest = Group("gloo", count, [name for name in names if name in REPEATS])
        yield pytest.param(rest, id=f"{label}-more", marks=pytest.mark.repeat)
