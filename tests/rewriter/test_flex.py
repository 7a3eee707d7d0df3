"""Calls of FlexAttention are sites. Uncompiled, it is the reference wherever a mask's lists were made from its mod."""

from functools import partial

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import attnfuse
from attnfuse.ir import blocks
from attnfuse.kernels import prepare_summary
from attnfuse.rewriter import flex as ours
from tests.rewriter.test_training import forwards  # noqa: F401
from tests.support import DEVICE, GPU, INF, Spy, attention, call_of, fixed, gradients, qkv

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
N, BLOCK = 72, 32
TILES = {"block_q": 32, "block_kv": 32, "block_q_dkv": 16, "block_kv_dkv": 32}
OWNER = (torch.arange(N, device=DEVICE) >= 50).int()
SLOPES, TABLE = fixed(4).abs().to(DEVICE) / 8, fixed(4, 2 * N).to(DEVICE)
PREFIX = torch.tensor([40, 3], device=DEVICE)
MASKS = {
    "documents": lambda b, h, i, j: (i >= j) & (OWNER[i] == OWNER[j]),
    "prefix": lambda b, h, i, j: (j < PREFIX[b]) | (j <= i),
    "by head": flex.and_masks(lambda b, h, i, j: (i - j).abs() <= 9 * h + 9, flex.noop_mask),
    "empty rows": lambda b, h, i, j: (i >= 40) & (j < 64),
}
MODS = {
    "none": None,
    "alibi": lambda s, b, h, i, j: s + SLOPES[h] * (j - i),
    "table": lambda s, b, h, i, j: torch.tanh(s / 3) * 3 + TABLE[h][i - j + N],
    "a mask in it": lambda s, b, h, i, j: torch.where((i + j) % 5 != 0, s, torch.tensor(-INF)),
}


@pytest.fixture(autouse=True)
def with_a_backward_on_a_cpu(monkeypatch):
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)


def mask_of(name, n=N):
    sizes = 2 if name == "prefix" else None, 4 if name == "by head" else None
    return create_block_mask(MASKS[name], *sizes, n, n, DEVICE, BLOCK)


def operands(b=2, h=4, n=N, **more):
    return qkv(b, h, n, n, 16, device=DEVICE, **more)


def fused(fn, kernel="flash", then="aot_eager", dynamic=False):
    spy, tiles = Spy(then), {"block_sizes": TILES} if kernel == "flash" else {}
    backend = attnfuse.backend(kernel=kernel, then=spy, strict=True, **tiles)
    return torch.compile(fn, backend=backend, fullgraph=True, dynamic=dynamic), spy


def assert_same(fn, args, reference=None, **options):
    compiled, spy = fused(fn, **options)
    torch.testing.assert_close(gradients(compiled, args), gradients(reference or fn, args), rtol=1e-4, atol=1e-4)
    assert not spy.nodes("flex_attention") and not spy.nodes("softmax")
    return spy


@pytest.mark.crossed
@pytest.mark.parametrize("mask", [*MASKS, None])
@pytest.mark.parametrize("mod", MODS)
def test_mods_and_masks(mod, mask):
    given = mask and mask_of(mask)
    fn = lambda *x: flex_attention(*x, MODS[mod], given, scale=0.3, enable_gqa=True)  # noqa: E731
    assert_same(fn, operands(kv_heads=2), kernel="reference")


@pytest.mark.parametrize(("mask", "kernel"), [("documents", "flash"), ("empty rows", "split_kv")])
def test_the_kernels_go_by_blocks(mask, kernel, monkeypatch):
    grids, real, given = [], prepare_summary._on_a_grid, mask_of(mask)
    monkeypatch.setattr(prepare_summary, "_on_a_grid", lambda *args: grids.append(args) or real(*args))
    spy = assert_same(lambda *x: flex_attention(*x, MODS["alibi"], given), operands(1, 1), kernel=kernel)
    assert grids and not spy.nodes("attnfuse.copy")[1:]


def test_16_bits_stay_16_bits():
    given, args = mask_of("documents"), operands(1, 1, dtype=torch.float16)
    compiled, spy = fused(lambda *x: flex_attention(*x, block_mask=given))
    torch.testing.assert_close(compiled(*args), flex_attention(*args, block_mask=given), rtol=0, atol=4e-3)
    (node,) = spy.nodes("attnfuse.flash")
    assert node.meta["example_value"][0].dtype == torch.float16 and blocks.by_blocks(call_of(node).attention.mask)


@pytest.mark.parametrize("kernel", ["reference", "flash"])
def test_the_lists_overrule_the_mod(kernel):
    """Row 0 has a partial block, row 1 a full one that the mod would hide, and row 2 a full one past the last key."""

    def lists(counts, indices):
        return [torch.tensor(x, dtype=torch.int32, device=DEVICE)[None, None] for x in (counts, indices)]

    some, full = (
        lists([1, 0, 1], [[0, 1, 2], [1, 0, 2], [1, 0, 2]]),
        lists([0, 1, 1], [[1, 0, 2], [2, 0, 1], [2, 1, 0]]),
    )
    given = BlockMask.from_kv_blocks(*some, *full, BLOCK, lambda b, h, i, j: j <= i - 2, seq_lengths=(N, N))
    i, j = torch.arange(N, device=DEVICE)[:, None], torch.arange(N, device=DEVICE)
    keep = torch.where(i < 32, j <= i - 2, (j >= 64) | ((i >= 64) & (j >= 32) & (j <= i - 2)))
    reference = lambda *x: torch.nn.functional.scaled_dot_product_attention(*x, keep)  # noqa: E731
    assert_same(lambda *x: flex_attention(*x, block_mask=given), operands(1, 1), reference, kernel=kernel)


@pytest.mark.parametrize("kernel", ["reference", "flash"])
def test_the_log_sum_exp_and_a_learned_tensor(kernel):
    given = mask_of("documents")

    def fn(q, k, v, slopes):
        mod = lambda s, b, h, i, j: s * slopes[h]  # noqa: E731
        out, aux = flex_attention(q, k, v, mod, given, return_aux=AuxRequest(lse=True))
        return out * aux.lse.sigmoid()[..., None]

    assert_same(fn, (*operands(1, 2), SLOPES[:2] + 1), kernel=kernel)


@pytest.mark.parametrize("kernel", ["reference", "flash"])
def test_both_results_beside_a_bias(kernel, monkeypatch):
    given, settle = mask_of("empty rows"), flex._apply_kernel_options
    if not GPU:  # where it refuses to give the largest logits
        monkeypatch.setattr(flex, "_apply_kernel_options", lambda *x: settle(*x[:-1], AuxRequest(lse=True)))

    def fn(*x):
        out, aux = flex_attention(*x, MODS["alibi"], given, return_aux=AuxRequest(lse=True, max_scores=True))
        return torch.cat([out, aux.lse.sigmoid()[..., None], aux.max_scores.detach().sigmoid()[..., None]], -1)

    assert_same(fn, operands(1, 1), kernel=kernel)


def test_a_learned_table():
    given = mask_of("prefix")

    def fn(q, k, v, table):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + table[h, i - j + N], given)

    assert_same(fn, (*operands(), TABLE), kernel="reference")


def test_layers_share_one_summary_and_a_new_mask_compiles_nothing():
    def fn(q, k, v, given):
        return flex_attention(flex_attention(q, k, v, block_mask=given), k, v, block_mask=given)

    def documents(owner):
        return create_block_mask(lambda b, h, i, j: owner[i] == owner[j], None, None, N, N, DEVICE, BLOCK)

    (compiled, spy), args = fused(fn), operands(1, 1)
    for given in map(documents, (OWNER, OWNER.flip(0))):
        torch.testing.assert_close(compiled(*args, given), fn(*args, given), rtol=1e-4, atol=1e-4)
    assert (len(spy.graphs), len(spy.nodes("attnfuse.flash")), len(spy.nodes("attnfuse.summary"))) == (1, 2, 1)


def test_lengths_share_one_graph():
    compiled, spy = fused(lambda q, k, v, given: flex_attention(q, k, v, block_mask=given), "reference", dynamic=None)
    for n in (70, 100, 130):
        args = *operands(n=n), create_block_mask(MASKS["prefix"], 2, None, n, n, DEVICE, BLOCK)
        torch.testing.assert_close(compiled(*args), flex_attention(*args[:3], block_mask=args[3]), rtol=1e-4, atol=1e-4)
    assert len(spy.graphs) == 2 and not spy.nodes("flex_attention")


def test_a_look_up_need_be_in_range_only_where_it_is_visible():
    given, table = create_block_mask(lambda b, h, i, j: (j <= i) & (i - j < 8), None, None, N, N, DEVICE), TABLE[0, :8]

    def fn(*x, clamp=lambda at: at):
        return flex_attention(*x, lambda s, b, h, i, j: s + table[clamp(i - j)], given)

    args = operands(1, 1)
    torch.testing.assert_close(fused(fn, "reference")[0](*args), fn(*args, clamp=lambda at: at.clamp(0, 7)))


NEAR_MISSES = {
    "do not read": lambda *x: flex_attention(*x, lambda s, b, h, i, j: s + TABLE[h].sum()),
    "that we do not": lambda *x: flex_attention(*x, lambda s, b, h, i, j: s + j.cumsum(-1)),
    "`sin`": lambda *x: flex_attention(*x, lambda s, b, h, i, j: s + TABLE[0][j].sin()),
    "written out": lambda *x: flex_attention(*x, lambda s, b, h, i, j: s + (i ^ j)),
}


@pytest.mark.parametrize("why", NEAR_MISSES)
def test_near_misses(why):
    fn = NEAR_MISSES[why]
    (site,) = attnfuse.explain(fn, kernel="reference")(*operands()).sites
    assert site.kernel is None and why in site.reason


def test_it_is_priced_against_itself():
    args = [torch.empty(4, 32, 4096, 128, dtype=torch.bfloat16, device="meta")] * 3
    given = create_block_mask(lambda b, h, i, j: j <= i, None, None, 4096, 4096, "cpu").to("meta")
    (site,) = attnfuse.explain(lambda *x: flex_attention(*x, block_mask=given), target="h100", then=nothing)(
        *args
    ).sites
    assert site.kernel == "flash" and "sdpa" not in site.candidates
    assert 1.3 < site.candidates["unchanged"] / site.candidates["flash"] < 2.2


def nothing(module, inputs):
    return lambda *_: [torch.empty(0)]


@pytest.mark.skipif(GPU, reason="it is about a CPU")
def test_by_default_a_cpu_keeps_it():
    (site,) = attnfuse.explain(flex_attention)(*operands()).sites
    assert site.matched and site.kernel is None


def test_a_mask_of_blocks_that_is_written_by_hand_keeps_its_finer_summary_if_blocks_say_little():
    def program(scores, table, padding):
        at = torch.arange(N, device=DEVICE)
        return scores.masked_fill(~(table[at[:, None] // 16, at // 16] & padding), -INF)

    compiled, spy = fused(attention(program))
    compiled(*operands(1, 1), torch.ones(5, 5, dtype=torch.bool, device=DEVICE), OWNER == 0)
    assert blocks.by_blocks(call_of(*spy.nodes("attnfuse.flash")).attention.mask) is None


def test_a_learned_table_keeps_a_long_or_dynamic_call(monkeypatch):
    def fn(q, k, v, table):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + table[h, i - j + N])

    def is_fused(dynamic):
        compiled, spy = fused(fn, "reference", "eager", dynamic)
        gradients(compiled, (*operands(), TABLE))
        return not spy.nodes("flex_attention")

    assert not is_fused(True)
    monkeypatch.setattr(ours, "_MOST_WRITTEN", 1000)
    assert not is_fused(False)


def test_lists_that_are_written_to_between_two_calls():
    def fn(q, k, v, given):
        first = flex_attention(q, k, v, block_mask=given)
        given.kv_num_blocks.zero_()
        return first, flex_attention(q, k, v, block_mask=given)

    given, args = create_block_mask(lambda b, h, i, j: i == j, None, None, N, N, DEVICE, BLOCK), operands(1, 1)
    torch.testing.assert_close(fused(fn, "reference")[0](*args, given), (args[2], torch.zeros_like(args[2])))


@pytest.mark.parametrize(("saved", "launches"), [([torch.ops.higher_order.flex_attention], 1), ([], 2)])
def test_a_selective_policy(forwards, saved, launches):  # noqa: F811
    policy = lambda _, op, *args, **kwargs: op in saved  # noqa: E731
    contexts = partial(create_selective_checkpoint_contexts, policy)
    compiled, _ = fused(lambda *x: checkpoint(flex_attention, *x, use_reentrant=False, context_fn=contexts).sin())
    gradients(compiled, operands(1, 1, 16))
    assert len(forwards) == launches
