import pytest
import torch
import torch.nn.functional as F

import attnfuse
from attnfuse.cost_model import copies
from attnfuse.cost_model.cost import Cost
from attnfuse.testing import assert_fused
from tests.support import DEVICE, Spy, assert_trains, call_of, gradients, masked

B, H, HK, D, PAGES, PAGE, WIDTH = 2, 4, 2, 8, 7, 16, 3
upto = masked(lambda i, j, lengths: j < lengths[:, None, None, None])


def arguments(batch=B, width=WIDTH, queries=1):
    q, (k, v) = torch.randn(batch, H, queries, D), torch.randn(2, PAGES, PAGE, HK, D)
    table = torch.randperm(PAGES)[: batch * width].view(batch, width)
    return [x.to(DEVICE).clone() for x in (q, k, v, table, torch.tensor([width * PAGE - 9, 5])[:batch])]


def tokens(pages):
    return pages.flatten(1, 2).transpose(1, 2)


def indexed(cache, table):
    return tokens(cache[table])


def both(gather):
    return lambda q, k, v, table, lengths: upto(q, gather(k, table), gather(v, table), lengths)


def slots(table):
    return (table[:, :, None] * PAGE + torch.arange(PAGE, device=table.device)).flatten(1)


def by_gather(cache, table):
    picked = table.view(-1, 1, 1, 1).expand(-1, PAGE, HK, D)
    return cache.gather(0, picked).view(len(table), -1, HK, D).transpose(1, 2)


def selected(cache, table):
    return cache.index_select(0, table.flatten()).view(len(table), -1, HK, D)[:, :40].transpose(1, 2)


def embedded(cache, table):
    return F.embedding(table, cache.flatten(1)).view(len(table), -1, HK, D)[:, :40].transpose(1, 2)


def stacked_in_the_page(q, k, v, table, lengths):
    return upto(q, *map(tokens, torch.stack([k, v], 1)[table].unbind(2)), lengths)


def stacked_in_the_head(q, k, v, table, lengths):
    return upto(q, *indexed(torch.cat([k, v], -1), table).chunk(2, -1), lengths)


def stacked_in_front(q, k, v, table, lengths):
    kv = torch.stack([k, v])
    return upto(q, tokens(kv[0, table]), tokens(kv[:, table][1]), lengths)


def appended(q, k, v, table, lengths):
    k[table[:, 0], 2] = q[:, :HK, 0]
    v.view(-1, HK, D).index_copy_(0, table[:, 0] * PAGE + 2, q[:, HK:, 0])
    return both(indexed)(q, k, v, table, lengths)


def by_sdpa(q, k, v, table, lengths):
    keep = torch.arange(WIDTH * PAGE, device=q.device) < lengths[:, None, None, None]
    return F.scaled_dot_product_attention(q, indexed(k, table), indexed(v, table), keep, enable_gqa=True)


GATHERS = {
    "index": both(indexed),
    "negative pages": both(lambda x, table: indexed(x, table - PAGES)),
    "index_select, sliced": both(selected),
    "sliced at the front": both(lambda x, table: indexed(x, table.int())[:, :, 3:]),
    "gather": both(by_gather),
    "take_along_dim": both(lambda x, table: tokens(x[None].take_along_dim(table[..., None, None, None], 1))),
    "embedding": both(embedded),
    "heads first": both(lambda x, table: x.transpose(1, 2).contiguous()[table].transpose(1, 2).flatten(2, 3)),
    "flat slots": both(lambda x, table: x.flatten(0, 1)[slots(table)].transpose(1, 2)),
    "stacked in the page": stacked_in_the_page,
    "stacked in the head": stacked_in_the_head,
    "stacked in front": stacked_in_front,
    "appended": appended,
    "sdpa": by_sdpa,
}


def fuse(fn, *args, kernel="split_kv"):
    """The site's reason, its description, and the graph's nodes that hold something as large as gathered keys."""
    spy = Spy()
    (site,) = assert_fused(fn, *args, kernel=kernel, then=spy, strict=True).sites
    (node,) = spy.nodes(f"attnfuse.{kernel}")
    sizes = [getattr(n.meta.get("example_value"), "numel", int)() for n in spy.nodes("")]
    return site.reason, call_of(node).attention, args[3].numel() * PAGE * HK * D in sizes


@pytest.mark.parametrize("name", GATHERS)
def test_pages_are_read_in_place(name):
    reason, attention, copied = fuse(GATHERS[name], *arguments())
    assert "read in place" in reason
    assert attention.cache is not None
    assert not copied


def test_the_address_is_minimal_and_unused_slots_are_never_read():
    _, _, v, table, _ = args = arguments()
    _, attention, _ = fuse(GATHERS["index"], *args)
    assert repr(attention.cache.slot) == "mod(@-1, 16)"
    assert repr(attention.cache.page) == "where(lt({0}, 0), add({0}, 7), {0})".format("load:1(@0, floordiv(@-1, 16))")
    assert repr(fuse(GATHERS["gather"], *args)[1].cache.page) == "load:1(@0, floordiv(@-1, 16))"
    want = GATHERS["index"](*args)
    v[table[1, 0], 5:], v[table[1, 1:]] = torch.nan, torch.nan
    got = torch.compile(GATHERS["index"], backend=attnfuse.backend(kernel="split_kv", then="eager"))(*args)
    torch.testing.assert_close(got, want, rtol=0, atol=2e-5)


def test_flash_reads_the_pages_of_one_sequence():
    _, attention, copied = fuse(GATHERS["index"], *arguments(batch=1, queries=5), kernel="flash")
    assert attention.cache is not None
    assert not copied


def test_a_dense_mask_with_an_empty_row():
    def fn(q, k, v, table, keep):
        return masked(lambda i, j: keep, "min")(q, indexed(k, table), indexed(v, table))

    keep = torch.rand(1, 1, 3, WIDTH * PAGE) < torch.tensor([[0.5], [0.0], [0.2]])
    assert fuse(fn, *arguments(batch=1, queries=3)[:4], keep.to(DEVICE))[1].cache is not None


def overwritten(at):
    def fn(q, *args):
        k, v, table, lengths = args
        gathered = indexed(k, table), indexed(v, table)
        args[at].zero_()
        return upto(q, *gathered, lengths)

    return fn


NEAR_MISSES = {
    "two tables": lambda q, k, v, table, n: upto(q, indexed(k, table), indexed(v, table.flip(1)), n),
    "two slices": lambda q, k, v, table, n: upto(q, indexed(k, table)[:, :, 1:], indexed(v, table)[:, :, :-1], n),
    "cache overwritten": overwritten(1),
    "table overwritten": overwritten(2),
    "arithmetic": both(lambda x, table: indexed(x, table) + 1),
    "a narrower cache": both(lambda x, table: indexed(x.half(), table).to(x.dtype)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_gathered(name):
    reason, attention, copied = fuse(NEAR_MISSES[name], *arguments())
    assert "read in place" not in reason
    assert attention.cache is None
    assert copied


@pytest.mark.parametrize("kernel", ["sdpa", "reference"])
def test_other_kernels_get_the_gathered_copy(kernel):
    (site,) = assert_fused(by_sdpa, *arguments(), kernel=kernel, strict=True).sites
    assert "read in place" not in site.reason


def test_table_widths_share_one_graph():
    spy, fn = Spy("aot_eager"), GATHERS["index"]
    fused = torch.compile(fn, backend=attnfuse.backend(kernel="split_kv", then=spy, strict=True))
    for width in (3, 2):
        args = arguments(width=width)
        torch._dynamo.mark_dynamic(args[3], 1)
        torch.testing.assert_close(fused(*args), fn(*args), rtol=0, atol=2e-5)
    (node,) = spy.nodes("attnfuse.split_kv")
    assert call_of(node).attention.cache.capacity.op == "size"


def test_gradients_reach_the_cache():
    fn, args = GATHERS["index"], arguments(batch=1)
    (node,) = assert_trains(fn, *args, kernel="split_kv").nodes("attnfuse.split_kv")
    assert call_of(node).attention.cache is None
    graph = torch.fx.experimental.proxy_tensor.make_fx(fn, pre_dispatch=True)(*args)
    assert "read in place" in attnfuse.rewrite(graph, args, kernel="split_kv").sites[0].reason
    torch.testing.assert_close(gradients(graph, args), gradients(fn, args), rtol=0, atol=2e-5)


def test_an_embedding_with_a_padding_row_keeps_its_own_gradient():
    fn = both(lambda x, table: tokens(F.embedding(table, x.flatten(1), padding_idx=0).unflatten(2, x.shape[1:])))
    graph = torch.fx.experimental.proxy_tensor.make_fx(fn, pre_dispatch=True)(*(args := arguments()))
    assert attnfuse.rewrite(graph, args, kernel="split_kv").sites[0].reason == "asked for by kernel='split_kv'"


def test_only_the_other_candidates_pay_for_the_copy(monkeypatch):
    monkeypatch.setattr(copies, "gather", lambda *_: Cost(around=1e6))

    def prices(fn):
        return attnfuse.explain(fn, target="h100")(*arguments()).sites[0].candidates

    paged, gathered = prices(GATHERS["index"]), prices(NEAR_MISSES["arithmetic"])
    assert paged["unchanged"] > 1e6 > max(paged["split_kv"], *gathered.values())
