import itertools
import statistics
from collections import defaultdict
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import attnfuse
from attnfuse.cost_model import backward, formulas, ours, profiles, pytorch, tiles
from attnfuse.cost_model.devices import Device
from attnfuse.cost_model.families import portable
from attnfuse.cost_model.problem import Problem
from attnfuse.ir.plan import BlockSizes, Pins
from attnfuse.rewriter.options import Options
from attnfuse.rewriter.pricing import Context
from attnfuse.rewriter.rewrite import Pass
from tests.support import attention, causal, masked, repeat_kv

GRAPHS, H100 = Pins(cuda_graphs=True), profiles.target("h100")


def problem(items=8, group=4, queries=1, keys=8192, d=128, itemsize=2):
    return Problem(items, group, queries, keys, d, d, itemsize, 1 - queries, keys - 1)


def test_splits_fill_the_gpu_and_no_more():
    splits = [ours.price("split_kv", problem(items), H100, GRAPHS).plan.splits for items in (8, 32, 128, 512)]
    assert splits == [16, 4, 1, 1]


def test_long_prefill_is_not_left_to_split_kv():
    for length in range(1500, 1600, 20):
        sizes = replace(problem(queries=length, keys=length, d=64), high=0)
        assert ours.cheapest(ours.KERNELS, sizes, H100, GRAPHS).kernel == "flash"


def test_row_tiles_are_counted_whole():
    causal_rows = replace(problem(queries=274, keys=274), high=0)
    assert formulas.mean_steps(causal_rows, (128, 128, 1)) == (1 + 2 + 3) / 3
    assert formulas.mean_steps(replace(causal_rows, low=-10), (64, 32, 1)) == (2 + 3 + 3 + 3 + 2) / 5


def test_splits_and_tiles_follow_the_phase():
    def plan(sequences, queries, singles=0.0):
        sizes = replace(problem(8 * sequences, queries=queries), cached=True, varlen=True, fill=0.6, singles=singles)
        return ours.cheapest(ours.KERNELS, sizes, H100, GRAPHS).plan

    few, many, speculative, chunked = plan(2, 1), plan(256, 1), plan(8, 16), plan(32, 512, 30 / 32)
    assert few.splits > speculative.splits > 2 >= max(many.splits, chunked.splits)
    assert (few.block_q, speculative.block_q, chunked.block_q) == (16, 64, 64)
    assert ours.price("split_kv", replace(problem(8, queries=256), cached=True), H100, GRAPHS).plan.block_q == 128


@pytest.mark.parametrize("ragged", [False, True])
def test_deterministic_plans_ignore_the_lengths_that_other_sequences_bring(ragged):
    pins = Pins(cuda_graphs=True, deterministic=True)
    sizes = (
        replace(problem(items, queries=queries if ragged else 1, keys=keys), cached=True, varlen=ragged)
        for items, queries, keys in ((8, 1, 64), (64, 3, 100_000), (2048, 900, 4096))
    )
    found = (ours.cheapest(ours.KERNELS, one, H100, pins) for one in sizes)
    assert len({(priced.kernel, replace(priced.plan, section=1)) for priced in found}) == 1


@pytest.mark.parametrize("target", profiles.TARGETS)
@pytest.mark.parametrize("d", [64, 128, 256])
def test_a_deterministic_backward_ignores_the_lengths_of_a_ragged_batch(target, d):
    pins, found = Pins(deterministic=True, backward="two passes"), set()
    for items, length in ((8, 16), (8, 128), (64, 512), (64, 4096), (2048, 900)):
        sizes = replace(problem(items, queries=length, keys=length, d=d), high=0, varlen=True)
        plans = backward.price(sizes, profiles.target(target), pins).plans
        found.add((replace(plans["dkv"], section=1), replace(plans["dq"], section=1)))
    assert len(found) == 1


def test_deterministic_plans_ignore_the_batch():
    pins = Pins(cuda_graphs=True, deterministic=True)
    assert len({ours.price("split_kv", problem(items), H100, pins).plan for items in (1, 8, 512)}) == 1


@pytest.mark.parametrize("kernel", ours.KERNELS)
@pytest.mark.parametrize("blocks", [BlockSizes(), BlockSizes(block_q=32), BlockSizes(block_kv=16)])
def test_every_head_has_a_plan_that_fits(kernel, blocks):
    for device, d, itemsize in itertools.product(map(profiles.target, profiles.TARGETS), (1, 40, 96, 256, 512), (2, 4)):
        sizes = problem(queries=100, d=d, itemsize=itemsize)
        plan = ours.price(kernel, sizes, device, Pins(blocks=blocks)).plan
        assert plan.family == "sm90" or portable.shared_memory(sizes, plan, device) <= device.shared_memory
        assert (plan.block_q, plan.block_kv) == (blocks.block_q or plan.block_q, blocks.block_kv or plan.block_kv)


def test_sdpa_is_priced_as_the_kernel_that_will_run():
    found = [
        pytorch.backend(problem(d=d, itemsize=size), pytorch.Usage(), H100) for d, size in ((128, 2), (512, 2), (64, 4))
    ]
    assert found == ["cudnn", "math", "math"]


@pytest.mark.parametrize(
    ("trains", "blocks", "count"),
    [
        (False, {}, 1),
        (True, {}, 2),  # the fused backward
        (True, {"block_q": 64, "block_kv": 64, "block_q_dq": 64, "block_kv_dq": 64}, 2),
        (True, {"block_q": 64, "block_kv": 64, "block_q_dq": 64, "block_kv_dq": 32}, 3),
    ],
)
def test_a_site_is_charged_for_the_summaries_that_its_graph_makes(monkeypatch, trains, blocks, count):
    charged, made, real = set(), [], ours._count_summaries

    def count_summaries(priced, back):
        if priced.kernel == "flash":
            charged.add(real(priced, back))
        return real(priced, back)

    monkeypatch.setattr(ours, "_count_summaries", count_summaries)
    monkeypatch.setattr(profiles, "interpreted", lambda: H100)
    args = [torch.empty(4, 16, 4096, 128, dtype=torch.float16, requires_grad=trains) for _ in range(3)]

    def then(module, inputs, **_):
        made.extend(module.graph.find_nodes(op="call_function", target=torch.ops.attnfuse.summary.default))
        return lambda *_: [args[0]]

    backend = attnfuse.backend(kernel="flash", then=then, strict=True, block_sizes=blocks)
    sdpa = F.scaled_dot_product_attention
    with torch.set_grad_enabled(trains):
        fused = torch.compile(lambda q, *rest: sdpa(sdpa(q, *rest), *rest), backend=backend)
        fused(*args, torch.empty(4, 1, 4096, 4096, dtype=torch.bool))
    assert charged == {len(made)} == {count}


def choice(fn, b, h, kv_heads, queries, keys, d, cuda_graphs=False, masks=(), target=H100):
    with FakeTensorMode():
        args = [torch.empty(b, *sizes, d, dtype=torch.bfloat16) for sizes in ((h, queries), *[(kv_heads, keys)] * 2)]
        args += [torch.empty(shape, dtype=torch.bool) for shape in masks]
        graph = make_fx(lambda given: fn(*given), pre_dispatch=True)(args)
    (site,) = Pass(Options(target=target), Context(cuda_graphs)).run(graph)
    return site.kernel


def sdpa_with(predicate):
    def fn(q, k, v):
        keep = predicate(torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2]))
        return F.scaled_dot_product_attention(q, *(repeat_kv(x, q.shape[1] // x.shape[1]) for x in (k, v)), keep)

    return fn


DENSE = [
    (causal, 4, 32, 8, 4096, 4096, 128),
    (sdpa_with(lambda i, j: j <= i), 4, 32, 8, 4096, 4096, 128),
    (lambda q, k, v: causal(q, k, v[..., :128]), 1, 128, 128, 4096, 4096, 192),
]


def test_dense_attention_goes_to_the_gluon_kernel():
    assert [choice(*case) for case in DENSE] == ["flash"] * 3


def test_without_gluon_dense_attention_goes_to_cudnn():
    older = replace(H100, portable_only=True)
    assert [choice(*case, target=older) for case in DENSE] == ["sdpa"] * 3
    assert choice(F.scaled_dot_product_attention, 2, 24, 24, 4608, 4608, 128, target=older) is None


def families(*case):
    return {ours.price("flash", *case).plan.family, backward.price(*case).plans["dkv"].family}


def test_gluon_kernels_take_only_what_they_serve():
    large = problem(64, queries=4096)
    assert families(large, H100, GRAPHS) == {"sm90"}
    forced = replace(GRAPHS, family="sm90")
    changes = {"itemsize": 4}, {"channels": 100}, {"channels": 16, "value_channels": 16}
    changes += {"channels": 576, "second": 64}, {"addressable": False}
    cases = [(replace(large, **change), H100, forced) for change in changes]
    cases += [(large, profiles.target("a100"), forced), (large, H100, replace(GRAPHS, family="portable"))]
    cases += [(large, H100, replace(forced, blocks=BlockSizes(32, None, 16)))]
    for case in cases:
        assert families(*case) == {"portable"}, case


def test_few_queries_do_not_take_the_fused_gluon_backward():
    """Its sums hold whole tiles: for one query of 64 channels, 256 times the bytes of dq."""
    for queries, fused in ((1, False), (16, False), (1024, True)):
        plans = backward.price(problem(4096, queries=queries, d=64), H100, replace(GRAPHS, family="sm90")).plans
        assert plans["dkv"].family == "sm90" and ("dq" not in plans) == fused


@pytest.mark.parametrize(("family", "formula"), [("gluon flash", ours._formula), ("gluon backward", backward._formula)])
def test_the_formulas_alone_come_near_the_timings_of_each_program_and_head(family, formula):
    """Corrections mend only what a calibration got to."""
    bare, ratios = Device.of(H100.calibration.facts), defaultdict(list)
    for sizes, _, time in H100.calibration.timings[family]:
        ratios[sizes.program, tiles.width(sizes)].append(time / formula(family, sizes, 0, bare).time)
    medians = {kind: statistics.median(found) for kind, found in ratios.items() if len(found) >= 5}
    assert len(medians) > 5 and all(2 / 3 < ratio < 3 / 2 for ratio in medians.values()), medians


def test_a_small_hand_written_site_becomes_one_call():
    fn = attention(lambda s: s + (torch.arange(128) > s.new_ones((1,)).cumsum(0)) * s.new_full((), -1e30))
    assert choice(fn, 1, 12, 12, 128, 128, 64) == "sdpa"


def test_masks_and_wide_heads_go_to_flash():
    assert choice(masked(lambda i, j: (j <= i) & (i - j < 1024)), 4, 32, 8, 4096, 4096, 128) == "flash"
    assert choice(attention(torch.tanh), 4, 32, 8, 4096, 4096, 128) == "flash"
    assert choice(causal, 2, 8, 2, 2048, 2048, 512) == "flash"


def test_masked_decoding_goes_to_split_kv():
    assert choice(sdpa_with(lambda i, j: j < i + 2048), 16, 32, 8, 1, 8192, 128) == "split_kv"


@pytest.mark.parametrize(("batch", "kv_heads", "keys"), [(16, 8, 8192), (16, 8, 32768), (64, 8, 2048), (8, 32, 4096)])
def test_a_static_cache_goes_to_the_kernels_that_skip_its_empty_part(batch, kv_heads, keys):
    def fn(q, k, v, keep):
        return F.scaled_dot_product_attention(q, *(repeat_kv(x, 32 // kv_heads) for x in (k, v)), keep)

    assert choice(fn, batch, 32, kv_heads, 1, keys, 128, masks=[(batch, 1, 1, keys)]) in ours.KERNELS


def test_a_small_site_stays_with_pytorch_unless_cuda_graphs_hide_the_host():
    fn = sdpa_with(lambda i, j: (i - j).abs() % 128 < 32)  # which takes a summary
    assert choice(fn, 1, 12, 12, 512, 512, 64) is None
    assert choice(fn, 1, 12, 12, 512, 512, 64, cuda_graphs=True) in ours.KERNELS


@pytest.mark.parametrize("itemsize", [2, 4])
def test_every_head_has_plans_in_99_kib(itemsize):
    """Only the smallest may be too large, and then a launch cuts v."""
    device = replace(profiles.target("a100"), shared_memory=99 << 10)
    for d in (1, 64, 96, 192, 256, 512):
        sizes = problem(queries=100, d=d, itemsize=itemsize)
        back = backward.price(sizes, device, Pins(backward="two passes")).plans
        plans = [("forward", ours.price(kernel, sizes, device, Pins()).plan) for kernel in ours.KERNELS]
        for part, plan in (*plans, *back.items()):
            fits = portable.shared_memory(sizes, plan, device, part) <= device.shared_memory
            assert fits == (part == "forward" or (d, itemsize) != (512, 4)) and (fits or plan.smaller() is None)
