"""Masks are followed back to their meaning. `description` also compares the values with eager."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import INF, attention, description, grid, masked, qkv

MIN = torch.finfo(torch.float32).min
LENGTHS = torch.tensor([9, 0]).view(2, 1, 1, 1)
KEEP = torch.tensor([[1] * 9, [0] * 4 + [1] * 5])


def bounds(found):
    return repr(found.mask.lower), repr(found.mask.upper), found.mask.keep is not None


BANDS = {
    "causal": (lambda i, j: i >= j, "None", "@-2"),
    "strictly causal": (lambda i, j: ~(j >= i), "None", "add(@-2, -1)"),
    "from the bottom right": (lambda i, j: j - i <= 3, "None", "add(@-2, 3)"),
    "window": (lambda i, j: (j <= i) & (j > i - 3), "add(@-2, -2)", "@-2"),
    "two-sided": (lambda i, j: (i - j).abs() <= 2, "add(@-2, -2)", "add(@-2, 2)"),
    "window wider than the sequence": (lambda i, j: (j <= i) & (i - j < 100), "None", "@-2"),
    "two causal masks": (lambda i, j: (j <= i + 1) & (j <= i), "None", "@-2"),
    "prefix": (lambda i, j: (j <= i) | (j < 3), "None", "maximum(@-2, 2)"),
    "diagonal": (lambda i, j: i == j, "@-2", "@-2"),
    "blocks": (lambda i, j: j // 2 <= i // 2, "None", "add(mul(floordiv(@-2, 2), 2), 1)"),
    "always true": (lambda i, j: (i >= 0) & (j < 9), "None", "None"),
    "tril": (lambda i, j: torch.ones(6, 9).tril(1) != 0, "None", "add(@-2, 1)"),
}


@pytest.mark.parametrize("name", BANDS)
def test_band(name):
    predicate, lower, upper = BANDS[name]
    assert bounds(description(masked(predicate), *qkv(nq=6, nk=9))) == (lower, upper, False)


@pytest.mark.parametrize(
    "predicate",
    [
        lambda i, j: (i - j) % 2 == 0,
        lambda i, j: (j < 2) | ((i - j).abs() < 2),
        lambda i, j: 2 * j <= i,
        lambda i, j: (i - j).to(torch.uint8) < 3,
        lambda i, j: (i - j) // 3 != -1,
    ],
)
def test_what_is_no_band_is_left_to_the_summary(predicate):
    assert description(masked(predicate, "min"), *qkv(nq=6, nk=9)).mask.keep is not None


def test_lengths_in_a_tensor_are_a_bound():
    found = description(masked(lambda i, j, n: j < n), *qkv(nq=6, nk=9), LENGTHS)
    assert bounds(found) == ("None", "add(load:0(@0, 0, 0, 0), -1)", False)


def test_contents_of_a_mask_are_never_taken_for_its_meaning():
    found = description(masked(lambda i, j, m: m), *qkv(nq=6, nk=6), torch.ones(6, 6).tril().bool())
    assert bounds(found) == ("None", "None", True)


def test_documents_in_a_plain_arange_cost_nothing():
    def same_document(i, j, positions=None):
        positions = j if positions is None else positions
        document = (torch.diff(positions, prepend=positions[:, :1] - 1) != 1).cumsum(-1)[0]
        return (j <= i) & (document[i] == document[j])

    assert bounds(description(masked(same_document), *qkv(nq=6, nk=6))) == ("None", "@-2", False)
    packed = torch.tensor([[0, 1, 2, 0, 1, 2]])
    assert bounds(description(masked(same_document), *qkv(nq=6, nk=6), packed)) == ("None", "@-2", True)


def padding(m):
    return m[:, None, None, :]


DEAD_ROWS = {
    "-inf": (lambda s, m: s.masked_fill(padding(m) == 0, -INF), "nan"),
    "finfo.min": (lambda s, m: torch.where(padding(m).bool(), s, MIN), "mean"),
    "-1e4": (lambda s, m: s.masked_fill(padding(m) == 0, -1e4), "mean"),
    "added finfo.min": (lambda s, m: s + (1.0 - padding(m).bool().float()) * MIN, "mean"),
    "subtracted": (lambda s, m: s - (padding(m) == 0) * 1e30, "mean"),
    "added to capped scores": (lambda s, m: s.tanh() * 50 + (padding(m) == 0) * -2e4, "redo"),
    "added twice": (lambda s, m: s + (padding(m) == 0) * MIN + (grid(s)[1] > grid(s)[0]) * MIN, "redo"),
    "two fills": (lambda s, m: s.masked_fill(padding(m) == 0, -1e9).masked_fill(grid(s)[1] > 5, -1e5), "redo"),
    "from integers": (lambda s, m: s + (1.0 - padding(m)) * MIN, "redo"),
    "clamped": (lambda s, m: s.masked_fill(padding(m) == 0, -INF).clamp(min=MIN), "mean"),
}


@pytest.mark.parametrize("name", DEAD_ROWS)
def test_row_with_no_visible_key(name):
    program, dead = DEAD_ROWS[name]
    found = description(attention(program), *qkv(nq=6, nk=9), torch.tensor([[1] * 6 + [0] * 3, [0] * 9]))
    assert (found.empty_rows, found.mask.keep is not None) == (dead, True)


@pytest.mark.parametrize("addend", [-1e4, -1e9])
def test_an_addend_that_a_score_can_outweigh_is_a_bias(addend):
    fn = attention(lambda s, m: s + (padding(m) == 0) * addend)
    found = description(fn, *qkv(nq=6, nk=9), torch.tensor([[1] * 6 + [0] * 3, [0] * 9]))
    assert (found.empty_rows, found.mask.parts) == ("redo", ())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_only_a_fill_within_reach_of_the_scores_needs_a_repair(dtype):
    def repair(program):
        found = description(attention(lambda s: program(s, grid(s)[1] > grid(s)[0])), *qkv(d=16, dtype=dtype))
        assert bounds(found) == ("None", "@-2", False)
        return found.repair

    lowest = torch.finfo(dtype).min
    assert repair(lambda s, future: s.masked_fill(future, lowest)) is None
    assert repair(lambda s, future: s + future.to(dtype) * lowest) is None
    assert repair(lambda s, future: s.masked_fill(future, -1e4)) == "redo"


def test_sdpa_gives_zeros_and_aligns_top_left():
    def fn(q, k, v, m):
        return F.scaled_dot_product_attention(q, k, v, padding(m).bool().expand(2, 1, 6, 9).tril())

    assert description(fn, *qkv(nq=6, nk=9), KEEP).empty_rows == "zero"
    found = description(lambda *args: F.scaled_dot_product_attention(*args, is_causal=True), *qkv(nq=6, nk=9))
    assert (*bounds(found), found.empty_rows) == ("None", "@-2", False, "none")


@pytest.mark.parametrize(
    "program",
    [
        lambda s, m: s.masked_fill(padding(m) == 0, -100.0),
        lambda s, m: s + padding(m).bool(),
        lambda s, m: s.masked_fill(padding(m) == 0, -1e4) * 1e-4,
        lambda s, m: s.masked_fill(padding(m) == 0, -1e4) * -1.0,
        lambda s, m: s.masked_fill(padding(m) == 0, -1e4) + 9999.0,
        lambda s, m: torch.tanh(s.masked_fill(padding(m) == 0, -INF)),
        lambda s, m: s.masked_fill(padding(m) == 0, -INF).clamp(min=-3.0),
    ],
)
def test_what_does_not_hide_is_no_mask(program):
    assert not description(attention(program), *qkv(nq=6, nk=9), KEEP).mask.parts


def test_alibi_is_computed_in_the_kernel():
    def alibi(scores, slopes):
        i, j = grid(scores)
        return scores - slopes[:, None, None] * (i - j).abs()

    found = description(attention(alibi), *qkv(), torch.rand(3))
    assert [len(load.args) for load in found.shown.find("load")] == [1]


def test_costly_lookup_is_read_from_one_tensor_without_the_batch():
    def relative(scores, table):
        i, j = grid(scores)
        bucket = ((i - j).abs() + 1).float().log().mul(2).long().clamp(max=7)
        return scores + F.embedding(bucket, table).permute(2, 0, 1).expand(2, -1, -1, -1)

    (load,) = description(attention(relative), *qkv(), torch.randn(8, 3)).shown.find("load")
    assert load.axes == {1, -2, -1}


def test_negative_indices_count_from_the_end():
    description(masked(lambda i, j, keep: keep[j - i]), *qkv(), torch.tensor([True, False, True] * 3))
