"""Steps that are taken to a new length are those that planning it afresh would give."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch
import triton.language as tl
from triton._C.libtriton import native_specialize_impl
from triton.backends.nvidia.compiler import CUDABackend

from attnfuse import functional
from attnfuse.cost_model import profiles
from attnfuse.functional import indices
from attnfuse.ir.symbols import Trace
from attnfuse.ir.view import View
from attnfuse.kernels import straight, template
from attnfuse.kernels.launch import Launch, Tiled
from attnfuse.kernels.static import Static, TileStatic
from attnfuse.kernels.steps import Steps
from attnfuse.runtime import bind, kin
from tests.kernels import steer
from tests.support import DEVICE, gradients


def normal(*shape):
    return torch.randn(shape, dtype=torch.float16, device=DEVICE)


def blank(*shape):
    return torch.empty(shape, dtype=torch.float16, device=DEVICE)


def offsets(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def causal(make, n):
    return gradients(partial(functional.flash_attn_func, causal=True, deterministic=True), [make(2, n, 2, 64)] * 3)


def by_heads(make, n):
    q, k, v = (make(2, heads, length, 64).transpose(1, 2) for heads, length in ((4, n - 8), (2, n), (2, n)))
    return [functional.flash_attn_func(q, k, v, window_size=(30, 0))]


def decode(make, n):
    return functional.flash_attn_with_kvcache(make(1, 1, 4, 64), *[make(1, n, 1, 64)] * 2, return_softmax_lse=True)


def packed(make, n):
    def attend(qkv):
        return functional.flash_attn_varlen_qkvpacked_func(qkv, offsets(0, 9, n), n, causal=True, deterministic=True)

    return gradients(attend, [make(n, 3, 2, 64)])


CALLS = causal, by_heads, decode, packed


@pytest.fixture
def planned(monkeypatch):
    """Gets an entry for each pass that is planned afresh."""
    found, real = [], kin._begin
    steer.forget(monkeypatch.setattr)
    monkeypatch.setattr(indices, "on_host", lambda q: False)
    monkeypatch.setattr(kin, "_begin", lambda *args: found.append(None) or real(*args))
    return found


@pytest.mark.parametrize("call", CALLS)
def test_a_new_length_is_not_planned_and_gives_the_same(call, planned):
    def run(n):
        torch.manual_seed(0)
        return call(normal, n)

    run(73), run(75)
    planned.clear()
    got = run(77)
    assert not planned
    bind.forget()
    assert all(map(torch.equal, got, run(77))) and planned


def _data(x):
    if isinstance(x, Launch):
        return x.kernel, x.grid, x.options, _data(x.tensors), x.fixed
    if isinstance(x, View | Tiled):
        return [_data(getattr(x, name)) for name in x.__slots__]
    return (type(x), *map(_data, x)) if isinstance(x, tuple | list) else x


@pytest.mark.parametrize("call", CALLS)
def test_at_any_length_a_template_declines_or_is_right(call, planned, monkeypatch):
    """With an H100's plans. Nothing is launched, and each pass is also planned afresh."""
    device, served = replace(profiles.target("h100"), calibration=None), []

    def function(source, constants, launches, slow):
        monkeypatch.setattr(Steps, "run", lambda steps, *_: [steps])
        (afresh,) = slow(*given[-1])
        monkeypatch.setattr(Steps, "run", allocate)
        served.append(_data((source, constants, launches)) == _data(tuple(straight.write(afresh))))
        return afresh.run

    def allocate(steps, *_):
        return [steps.allocate(x) for x in steps.results]

    given, layouts, rng = [], bind.layouts, random.Random(0)
    monkeypatch.setattr(bind, "layouts", lambda tensors: given.append(tensors) or layouts(tensors))
    monkeypatch.setattr(profiles, "for_kernels", lambda _: device)
    monkeypatch.setattr(Steps, "run", allocate)
    monkeypatch.setattr(straight, "function", function)
    for n in rng.sample(range(900, 1300), 120):
        call(blank, n)
    assert all(served) and len(served) > 30


def test_triton_tells_no_more_integers_apart_than_a_template_does():
    numbers = [x + step for x in (0, 48, 1 << 31, -(1 << 31), 1 << 40, 1 << 63) for step in (-16, -8, -1, 0, 1, 2, 4)]
    kinds = {(template.specialisation(n), native_specialize_impl(CUDABackend, n, False, True, True)) for n in numbers}
    assert len(kinds) == len(dict(kinds))


def test_whatever_reads_a_symbol_leaves_a_guard():
    def traced(function):
        trace = Trace([6])
        return trace.function(trace.spell(function(*trace.inputs)))

    assert [traced(lambda n: max(2 * n, 10) + 1)([n]) for n in (4, 5, 7)] == [None, 11, 15]
    for read in (hash, int, float, str, lambda n: len(range(n))):
        assert [traced(read)([n]) for n in (6, 7)] == [read(6), None]


def test_no_symbol_stays_in_a_kernels_constants():
    Static(TileStatic(16, 16)).having(channels=Trace([12345]).inputs[0])
    held = Static(TileStatic(16, 16)).having(channels=12345).tile.channels
    assert type(held.value if isinstance(held, tl.constexpr) else held) is int
