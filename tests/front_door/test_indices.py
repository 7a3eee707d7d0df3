"""Offsets, lengths and pages that are out of range: the host raises where it can read them, and the kernels assert."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from triton.runtime.errors import InterpreterError

from attnfuse import functional as F
from attnfuse import paddle
from attnfuse.functional import indices
from attnfuse.kernels.launch import Launch
from tests.front_door.loops import HALF, ON_CPU, ints, randn, routes
from tests.kernels import steer
from tests.support import GPU, needs_gpu

interpreted = pytest.mark.skipif(GPU, reason="a failed assertion ends the process's use of the GPU")


def decode(place, queries=1, new=0, positions=0, slots=16, **given):
    """Two sequences, over three rows or pages."""
    q, k, v = (randn(place, 2, n, 1, 16) for n in (queries, new, new))
    given = {name: ints(place, x) if isinstance(x, list) else x for name, x in given.items()}
    written = [k, v, *(randn(place, positions, 8) for _ in range(2 * bool(positions)))] if new else []
    return F.flash_attn_with_kvcache, (q, *randn(place, 2, 3, slots, 1, 16), *written), given


def ragged(place, queries, keys, table=None, **given):
    q, k = randn(place, 6, 1, 16), randn(place, *((3, 16) if table else (9,)), 1, 16)
    args = q, k, k, ints(place, queries), ints(place, keys), 6, 9
    return F.flash_attn_varlen_func, args, {"block_table": table and ints(place, table), **given}


def latent(place, lengths, table, **given):
    args = randn(place, 2, 1, 2, 24), randn(place, 3, 16, 24), ints(place, table), ints(place, lengths), 16
    return F.mla_decode, args, given


def backward(place, queries, keys):
    x, lse = randn(place, 6, 1, 16), torch.zeros(1, 6, device=place[0])
    return F.mla_varlen_backward, (x, x, x, x, x, lse, ints(place, queries), ints(place, keys)), {}


def padded(place, queries, keys):
    args = randn(place, 8, 3, 1, 16), ints(place, queries), ints(place, keys), 4, 4, None
    return paddle.flash_attn_varlen_qkvpacked, args, {}


def pages(*second, length=20, **given):
    return {"cache_seqlens": [3, length], "block_table": [[0, -1], list(second)], **given}


# What makes the call, its arguments, and the name that the error must hold.
BAD = {
    "a length past the cache": (decode, {"cache_seqlens": [3, 17]}, "cache_seqlens"),
    "a negative length": (decode, {"cache_seqlens": [-1, 3], "num_splits": 2}, "cache_seqlens"),
    "a length past the table": (decode, pages(1, 2, length=33), "cache_seqlens"),
    "a page past the cache": (decode, pages(1, 3), "block_table"),
    "a negative page, split": (decode, pages(-1, 2, num_splits=2), "block_table"),
    "a page under many queries": (decode, pages(1, 3, queries=64, num_splits=1), "block_table"),
    "the last page of a window": (decode, pages(-1, 2, window_size=(4, 0)), "block_table"),
    "the first query's window": (decode, pages(-1, 2, window_size=(3, 0), queries=2), "block_table"),
    "a row past the cache": (decode, {"cache_batch_idx": [0, 3]}, "cache_batch_idx"),
    "a negative row": (decode, {"cache_batch_idx": [-1, 0], "cache_seqlens": [1, 1]}, "cache_batch_idx"),
    "a negative pad": (decode, {"cache_leftpad": [0, -1]}, "cache_leftpad"),
    "a pad past the length": (decode, {"cache_leftpad": [0, 5], "cache_seqlens": [3, 4]}, "cache_leftpad"),
    "a key past the end": (decode, {"new": 2, "cache_seqlens": [3, 15]}, "cache_seqlens"),
    "a key before the start": (decode, {"new": 2, "cache_seqlens": [3, -1]}, "cache_seqlens"),
    "a key for no page": (decode, pages(-1, 2, length=15, new=3, window_size=(0, 0)), "block_table"),
    "a key for no row": (decode, {"new": 1, "cache_seqlens": [0, 0], "cache_batch_idx": [0, -1]}, "cache_batch_idx"),
    "a key past the rotary table": (decode, {"new": 2, "positions": 5, "cache_seqlens": [3, 4]}, "rotary_cos"),
    "a query past the rotary table": (
        decode,
        {"queries": 3, "new": 1, "positions": 5, "cache_seqlens": [3, 0], "causal": True},
        "rotary_cos",
    ),
    "queries past the end": (ragged, {"queries": [0, 2, 7], "keys": [0, 4, 9]}, "cu_seqlens_q"),
    "queries that decrease": (ragged, {"queries": [0, 4, 2], "keys": [0, 4, 9]}, "cu_seqlens_q"),
    "keys before the start": (ragged, {"queries": [0, 2, 6], "keys": [-1, 4, 9]}, "cu_seqlens_k"),
    "keys that decrease": (ragged, {"queries": [0, 6, 6], "keys": [0, 4, 3]}, "cu_seqlens_k"),
    "keys past the table": (ragged, {"queries": [0, 6], "keys": [0, 17], "table": [[0]]}, "cu_seqlens_k"),
    "a page of a prefill": (ragged, {"queries": [0, 6], "keys": [0, 17], "table": [[0, 3]]}, "block_table"),
    "a latent's page": (latent, {"lengths": [1, 1], "table": [[0], [3]]}, "block_table"),
    "a latent's length": (latent, {"lengths": [1, 17], "table": [[0], [1]]}, "cache_seqlens"),
    "the backward alone": (backward, {"queries": [0, 2, 6], "keys": [0, 2, 7]}, "cu_seqlens_k"),
    "a sequence longer than its padding": (padded, {"queries": [0, 5, 6], "keys": [0, 4, 6]}, "cu_seqlens_q"),
}
LEGAL = {
    "a full table": (decode, pages(1, 2, length=32)),
    "the rest of a table": (decode, pages(1, 99, length=16, num_splits=2)),
    "pages behind the window": (decode, pages(-1, 2, window_size=(3, 0))),
    "pages behind the pad": (decode, pages(-1, 2, cache_leftpad=[0, 16])),
    "a padding row": (decode, {"cache_seqlens": [3, 0], "cache_batch_idx": [0, -1], "cache_leftpad": [3, 7]}),
    "a padding row's pages": (decode, pages(-1, -1, length=0)),
    "the last place and position": (decode, {"new": 2, "positions": 16, "cache_seqlens": [0, 14]}),
    "a pad among the new keys": (decode, {"new": 3, "cache_seqlens": [0, 0], "cache_leftpad": [0, 2]}),
    "queries at one position": (decode, {"queries": 3, "new": 1, "positions": 5, "cache_seqlens": [4, 0]}),
    "tokens of no sequence": (ragged, {"queries": [1, 1, 5], "keys": [2, 9, 9]}),
    "the pages of no query": (ragged, {"queries": [0, 6, 6], "keys": [0, 9, 18], "table": [[0], [-1]]}),
}


def run(make, given, place=HALF):
    fn, args, options = make(place, **given)
    return fn(*args, **options)


@pytest.mark.parametrize("case", BAD)
def test_the_host_raises_before_anything_is_written(case):
    make, given, name = BAD[case]
    fn, args, options = make(ON_CPU, **given)
    before = [x.clone() for x in args[:3] if isinstance(x, torch.Tensor)]
    with pytest.raises(ValueError, match=name):
        fn(*args, **options)
    assert all(map(torch.equal, before, args))


@interpreted
@pytest.mark.parametrize("case", BAD)
def test_the_kernels_assert(monkeypatch, case):
    monkeypatch.setattr(indices, "on_host", lambda _: False)
    with pytest.raises(InterpreterError, match=f"attnfuse: {BAD[case][2]}"):
        run(*BAD[case][:2])


@interpreted
@pytest.mark.parametrize(
    ("make", "given", "name"),
    [
        (ragged, {"queries": [0] * 130 + [6, 5], "keys": [0] * 132}, "cu_seqlens_q"),
        (decode, {"cache_seqlens": [0, 9600], "block_table": [[0] * 600, [0] * 599 + [3]]}, "block_table"),
    ],
)
def test_a_check_takes_several_steps(monkeypatch, make, given, name):
    monkeypatch.setattr(indices, "on_host", lambda _: False)
    monkeypatch.setattr("attnfuse.kernels.portable.forward.sequence_of", lambda *_: (None, None, False))
    with pytest.raises(InterpreterError, match=name):
        run(make, given)


@pytest.mark.parametrize("case", LEGAL)
def test_what_no_key_uses_is_legal(case):
    for place in (HALF, ON_CPU):
        assert run(*LEGAL[case], place).isfinite().all()


@pytest.mark.parametrize("splits", [1, 2])
def test_a_decode_takes_no_launch_for_its_checks(splits, monkeypatch):
    launches, real = [], Launch.__call__
    steer.forget(monkeypatch.setattr)
    monkeypatch.setattr(Launch, "__call__", lambda *args: launches.append(None) or real(*args))
    run(decode, pages(1, 2, num_splits=splits))
    assert len(launches) == splits


@routes()
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"cache_seqlens": 16}, r"cache_seqlens must be from 0 to 15 \(1 new keys must fit in 16 places\), not 16"),
        ({"cache_seqlens": -1}, "cache_seqlens must be from 0 to 15 .*, not -1"),
        ({"cache_seqlens": 1 << 40}, "cache_seqlens must be from 0 to 15"),
        ({"cache_seqlens": 5, "positions": 2}, r"from 0 to 1 \(rotary_cos has 2 positions\), not 5"),
    ],
)
def test_a_number_is_checked_on_the_host(place, given, message):
    fn, args, options = decode(place, new=1, **given)
    before = args[1].clone()
    with pytest.raises(ValueError, match=message):
        fn(*args, **options)
    assert torch.equal(args[1], before)


def test_a_compiled_call_raises_before_it_writes():
    fn, args, options = decode(ON_CPU, **pages(1, 2, new=1))
    compiled = torch.compile(fn, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(*args, **options), fn(*args, **options))
    options["block_table"][1, 0], args[3][:], before = 3, 7.0, args[1].clone()
    with pytest.raises(ValueError, match=r"block_table\[1, 0\]"):
        compiled(*args, **options)
    assert torch.equal(args[1], before)


def test_compiled_lengths_share_a_graph():
    fn, args, _ = decode(ON_CPU, new=1, positions=9)
    compiled = torch.compile(fn, backend="eager")
    for length in (3, 4):
        compiled(*args, cache_seqlens=length)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(*args, cache_seqlens=8), fn(*args, cache_seqlens=8))
    with pytest.raises(ValueError, match="rotary_cos"):
        compiled(*args, cache_seqlens=9)


# One for each launch that asserts: the call, the good arguments, and the entry that then becomes 99.
ON_THE_GPU = {
    "split_kv": (decode, pages(1, 2, num_splits=1), "block_table"),
    "merge": (decode, pages(1, 2, num_splits=2), "cache_seqlens"),
    "check": (decode, pages(1, 2, queries=64, num_splits=1), "block_table"),
    "append": (decode, {"new": 1, "cache_seqlens": [0, 0], "cache_batch_idx": [0, 1]}, "cache_batch_idx"),
    "gluon": (ragged, {"queries": [0, 2, 6], "keys": [0, 4, 9], "causal": True}, "cu_seqlens_k"),
}


def fail_on_the_gpu(case):
    """In a CUDA graph of a call that is replayed, which shows that the host reads nothing."""
    make, given, name = ON_THE_GPU[case]
    if case == "gluon":
        steer.take_gluon(setattr)
    fn, args, options = make(HALF, **given)
    want, *_ = [fn(*args, **options) for _ in range(20)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = fn(*args, **options)
    graph.replay()
    print("right:", torch.equal(out, want), flush=True)
    options.get(name, args[-3]).view(-1)[-1] = 99
    graph.replay()
    torch.cuda.synchronize()


@needs_gpu
@pytest.mark.parametrize("case", ON_THE_GPU)
def test_a_gpu_asserts(case):
    code = f"from tests.front_door.test_indices import fail_on_the_gpu; fail_on_the_gpu({case!r})"
    done = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    said = done.stdout + done.stderr
    assert "right: True" in said and "device-side assert" in said, said
    assert f"attnfuse: {ON_THE_GPU[case][2]} must" in said, said
