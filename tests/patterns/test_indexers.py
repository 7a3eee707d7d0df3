"""Indexers: a product, a pointwise program, a sum over heads, a mask and `topk`."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import attnfuse
from attnfuse.ir import text
from attnfuse.ir.evaluate import Evaluator
from attnfuse.runtime import indexer
from attnfuse.testing import assert_fused
from tests.support import DEVICE, DTYPES, INF, Spy, grid

LOWEST = torch.finfo(torch.float32).min


def arguments(b=2, queries=9, heads=3, keys=21, d=16, dtype=torch.float32):
    shapes = (b, queries, heads, d), (b, keys, d), (b, queries, heads)
    return [torch.randn(shape).to(DEVICE, dtype) for shape in shapes]


def future(scores):
    i, j = grid(scores)
    return j > i + scores.shape[-1] - scores.shape[-2]


def summed(q, k, w):
    each = F.relu(torch.matmul(q.float(), k.mT.float().unsqueeze(1)) * 0.25)
    return torch.matmul(w.float().unsqueeze(-2), each).squeeze(-2)


def usual(q, k, w):
    scores = summed(q, k, w)
    return scores.masked_fill(future(scores), -INF).topk(4, dim=-1)


def heads_first(q, k, w):
    each = (q.transpose(1, 2) / 3 @ k[:, None].mT).sigmoid_()
    scores = (each * w.mT[..., None]).sum(1, keepdim=True)
    scores.masked_fill_(future(scores), LOWEST)
    return torch.topk(scores, 4)


def keys_first(q, k, w):
    each = torch.einsum("btc,bshc->btsh", k, q).square()
    return torch.einsum("btsh,bsh->bts", each, w).topk(4, 1, largest=False)


def folded(q, k, w):
    each = torch.bmm(q.flatten(1, 2), k.mT).unflatten(1, q.shape[1:3])
    scores = each.tanh().mean(2)
    return (scores + torch.where(future(scores), LOWEST, 0.0)).topk(min(4, k.shape[1])).indices.int()


def by_sorting(q, k, w):
    values, indices = summed(q, k, w).sort(dim=-1, descending=True, stable=True)
    return values[..., :4], indices[..., :4]


def kept_too(q, k, w):
    return (scores := summed(q, k, w)), scores.topk(4).indices


def unbatched(q, k, w):
    return ((q[0] @ k[0].T).relu() * w[0, :, :, None]).sum(-2).topk(1)


def fused(fn, *args, kernel="sparse", **options):
    spy = Spy()
    assert_fused(fn, *args, kernel=kernel, strict=True, then=spy, **options)
    (node,) = spy.nodes("attnfuse.indexer")
    assert not [x for word in ("matmul", "einsum", "bmm") for x in spy.nodes(word)]
    return node


@pytest.mark.parametrize("kernel", ["sparse", "reference"])
@pytest.mark.parametrize("fn", [usual, heads_first, keys_first, folded, by_sorting, kept_too, unbatched])
def test_spellings(fn, kernel):
    assert (fused(fn, *arguments(), kernel=kernel).args[3] is None) == (fn in (by_sorting, kept_too))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("queries", "heads", "keys", "d"), [(1, 70, 130, 40), (70, 2, 150, 8), (5, 5, 70, 256)])
def test_sizes_and_operands_that_were_only_widened(dtype, queries, heads, keys, d):
    node = fused(usual, *arguments(1, queries, heads, keys, d, dtype))
    assert node.args[0][0].meta["example_value"].dtype == dtype


@pytest.mark.parametrize("kernel", ["sparse", "reference"])
def test_rows_go_in_chunks(monkeypatch, kernel):
    monkeypatch.setattr(indexer, "_KERNEL", (1, 4))
    monkeypatch.setattr(indexer, "_PYTORCH", (1, 4))
    for fn in (usual, kept_too):
        fused(fn, *arguments(), kernel=kernel)


@pytest.mark.parametrize("fn", [usual, folded])
def test_hidden_keys_need_no_product(fn):
    node = fused(fn, *arguments(), kernel="reference")
    needed = Evaluator((2, 3, 9, 21), [], node.args[1], "cpu")(text.loads(node.args[2]).needed)
    assert torch.equal(needed.squeeze(), ~future(torch.empty(9, 21)))


def test_an_addend_that_the_scores_can_be_told_from_still_orders_the_hidden_keys():
    def fn(q, k, w):
        scores = summed(q, k, w)
        return (scores + (grid(scores)[1] > 1) * -1e3).topk(5).indices

    fused(fn, *arguments(keys=140))


def test_one_graph_serves_all_lengths():
    spy = Spy("aot_eager")
    compiled = torch.compile(folded, backend=attnfuse.backend(kernel="sparse", strict=True, then=spy), dynamic=True)
    for queries, keys in ((9, 21), (7, 140)):
        args = arguments(queries=queries, keys=keys)
        assert torch.equal(compiled(*args), folded(*args))
    assert len(spy.nodes("attnfuse.indexer")) == 1


def test_scores_that_are_only_compared_need_no_gradient():
    def fn(q, k, w):
        values, indices = usual(q, k, w)
        return k[0, indices.masked_fill(values == -INF, 0)]

    with torch.enable_grad():
        fused(fn, *(x.requires_grad_() for x in arguments()))


def with_heads_read(q, k, w):
    each = (q @ k[:, None].mT).relu()
    return each.sum(2).topk(4), each.amax()


def by_blocks(q, k, w):
    return (q.transpose(1, 2) @ k[:, None].mT).unflatten(-1, (7, 3)).amax(-1).topk(2)


def own_keys(q, k, w):
    return (q.transpose(1, 2) @ torch.stack([k, k.flip(1), -k], 1).mT).relu().sum(1).topk(4)


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (with_heads_read, "elsewhere"),
        (by_blocks, "no axis of heads"),
        (own_keys, "share their keys"),
        (usual, "gradient"),
    ],
)
def test_near_misses(fn, words):
    with torch.enable_grad():
        args = [x.requires_grad_(fn is usual) for x in arguments()]
        (site,) = attnfuse.explain(fn, kernel="reference", strict=True)(*args).sites
    assert site.kernel is None and words in site.reason


def test_a_write_without_gradients_leaves_the_scores_theirs():
    def fn(q, k, w):
        scores = summed(q, k, w)
        with torch.no_grad():
            scores.clamp_(max=5)
        return scores.topk(3).values

    with torch.enable_grad():
        compiled = torch.compile(fn, backend=attnfuse.backend(kernel="reference", then="eager"))
        assert compiled(*(x.requires_grad_() for x in arguments())).requires_grad


def test_tangents_pass():
    def fn(q, k, w):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(summed(forward_ad.make_dual(q, 2 * q), k, w).topk(3).values).tangent

    compiled, args = torch.compile(fn, backend=attnfuse.backend(kernel="reference", then="eager")), arguments()
    torch.testing.assert_close(compiled(*args), fn(*args))


def test_a_router_is_not_looked_at():
    weight = torch.nn.Parameter(torch.randn(8, 16, device=DEVICE))

    def fn(x):
        return (x @ weight.T).sigmoid().unflatten(-1, (4, 2)).sum(-1).topk(2).indices

    assert not attnfuse.explain(fn, kernel="reference")(arguments()[1]).sites


@pytest.mark.parametrize(
    ("queries", "keys", "kernel"), [(1, 64, None), (1, 1 << 17, "indexer"), (4096, 4096, "indexer")]
)
def test_it_is_taken_where_it_pays(queries, keys, kernel):
    shapes = (1, queries, 64, 128), (1, keys, 128), (1, queries, 64)
    args = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    (site,) = attnfuse.explain(usual, target="h100")(*args).sites
    assert site.kernel == kernel
