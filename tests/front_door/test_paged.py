"""KV caches, paged and not."""

import math

import pytest
import torch

from attnfuse import functional as F
from tests.front_door import loops
from tests.front_door.loops import HALF, assert_accurate, cases, ints, offsets, randn, routes
from tests.support import GPU, needs_gpu


def history(place, lengths, heads, size):
    return [(randn(place, n, heads, size), randn(place, n, heads, size)) for n in lengths]


def over(sequences, **options):
    """The loop, as a function of the queries alone."""
    return lambda q: loops.each(
        q, *([x.to(q[0].dtype) for x in part] for part in zip(*sequences, strict=True)), **options
    )


def assert_decodes(found, q, sequences, **options):
    plain, exact = (over(sequences, **options)(x) for x in (q, q.double()))
    for ours, *theirs in zip(found, plain, exact, strict=False):
        loops.assert_close(ours, *map(torch.stack, theirs))


LARGE = [(16, [4000, 1, 0, 777], (1, 32, 8, 128), {}), (256, [1025, 300], (130, 4, 1, 96), {"causal": True})]


@pytest.mark.parametrize(
    ("place", "page_size", "lengths", "shape", "options"),
    cases(
        (16, [203, 0, 1, 16], (1, 4, 2, 16), {"num_splits": 3}),
        (32, [63, 65, 2], (5, 2, 1, 24), {"causal": True, "softcap": 2.0}),
        (256, [300], (3, 2, 2, 16), {"window_size": (70, 0), "num_splits": 1, "alibi_slopes": (2,)}),
        (768, [800], (1, 1, 1, 16), {}),
        (1, [70, 3], (2, 2, 1, 16), {"causal": True}),
        (24, [130, 24], (1, 2, 1, 16), {}),
        *(LARGE if GPU else []),
    ),
)
def test_paged(place, page_size, lengths, shape, options):
    n, h, hk, d = shape
    options = {**options, **{name: torch.rand(options[name]).to(place[0]) for name in {"alibi_slopes"} & set(options)}}
    q, sequences = randn(place, len(lengths), n, h, d), history(place, lengths, hk, d)
    k, v, table = loops.paged(place, sequences, page_size, max(lengths) // page_size + 2, hk, d)
    given = {"cache_seqlens": ints(place, lengths), "block_table": table, **options}
    with F.check_indices():
        found = F.flash_attn_with_kvcache(q, k, v, **given, return_softmax_lse=True)
    options.pop("num_splits", None)
    assert_decodes(found, q, sequences, **options)


@routes()
def test_chunked_prefill_beside_decodes(place):
    queries, keys = [1, 0, 70, 1, 2], [40, 9, 113, 1, 0]
    q, sequences = randn(place, sum(queries), 2, 16), history(place, keys, 1, 16)
    (k, v, table), ends = loops.paged(place, sequences, 16, 9, 1, 16), (offsets(place, queries), offsets(place, keys))

    def ours(q):
        return F.flash_attn_varlen_func(q, k, v, *ends, 70, 113, causal=True, block_table=table)

    assert_accurate(ours, lambda q: torch.cat(over(sequences, causal=True)(q.split(queries))[0]), q)


@routes()
@pytest.mark.parametrize("ragged", [False, True])
def test_pages_behind_the_window_may_be_given_away(place, ragged):
    """The first query sees the keys from 32 on, and from 35 on."""
    lengths, options = [40, 43], {"window_size": (6, 0), "alibi_slopes": torch.rand(2).to(place[0])}
    q, sequences = randn(place, 2, 2, 2, 16), history(place, lengths, 1, 16)
    k, v, table = loops.paged(place, sequences, 16, 3, 1, 16)
    k[table[1, 2], :3] = v[table[1, 2], :3] = math.nan
    table[:, :2] = -1

    def ours(**options):
        if not ragged:
            return F.flash_attn_with_kvcache(q, k, v, cache_seqlens=ints(place, lengths), block_table=table, **options)
        ends = offsets(place, [2, 2]), offsets(place, lengths)
        return F.flash_attn_varlen_func(q.flatten(0, 1), k, v, *ends, 2, 43, block_table=table, **options).view(q.shape)

    with F.check_indices():
        assert_decodes([ours(**options)], q, sequences, **options)
        with pytest.raises(ValueError, match=r"block_table\[0, 1\]"):
            ours(window_size=(7, 0))


@routes()
def test_autograd_learns_of_a_write(place):
    cache, new = randn(place, 1, 4, 1, 8), randn(place, 1, 1, 1, 8)
    with torch.enable_grad():
        loss = (cache * new.clone().requires_grad_()).sum()
    F.flash_attn_with_kvcache(new, cache.clone(), cache, new, new, cache_seqlens=2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@routes()
@pytest.mark.parametrize("length", [None, 9])
def test_one_length_for_all(place, length):
    q, k, v = (randn(place, 2, n, 2, 16) for n in (2, 20, 20))
    with torch.enable_grad():
        out = F.flash_attn_with_kvcache(q.requires_grad_(), k, v, cache_seqlens=length, causal=True)
    assert not out.requires_grad
    assert_decodes([out], q, list(zip(k[:, :length], v[:, :length], strict=True)), causal=True)


@pytest.mark.parametrize(
    ("place", "layout", "half", "interleaved", "options"),
    cases(
        ("rows", 0, True, {"causal": True}),
        ("rows", 12, False, {}),
        ("rows", 4, True, {"window_size": (7, -1)}),
        ("pages", 5, False, {"causal": True}),
        ("pages", 12, True, {}),
    ),
)
def test_append(place, layout, half, interleaved, options):
    lengths, pads, rows, new, heads, d = [15, 0, 29], [4, 0, 17], [3, 0, 1], 3, 3, 24
    q, k, v = randn(place, 3, new, 6, d), randn(place, 3, new, heads, d), randn(place, 3, new, heads, d)
    cos, sin = loops.angles(place, 32, half) if half else (None, None)

    def turned(x, step):
        if not half:
            return x
        tokens = [
            loops.turn(x[b, i], cos, sin, n + i * step, interleaved) for b, n in enumerate(lengths) for i in range(new)
        ]
        return torch.stack(tokens).view(x.shape)

    caches, given = torch.full((2, 6, 16, heads, d), math.nan).to(*place), {"cache_leftpad": ints(place, pads)}
    if layout == "rows":
        caches, given["cache_batch_idx"] = (
            caches.new_full((4, 32, 2, heads, d), math.nan).movedim(2, 0),
            ints(place, rows),
        )
        where = [[(row, at) for at in range(32)] for row in rows]
    else:
        table = torch.randperm(6).view(3, 2).tolist()
        given["block_table"], where = ints(place, table), [[(t[at // 16], at % 16) for at in range(32)] for t in table]
    for places, pad, length in zip(where, pads, lengths, strict=True):
        for page, slot in places[pad:length]:
            caches[:, page, slot] = randn(place, 2, heads, d)
    expected, keys = caches.clone(), turned(k, 1)
    for b, length in enumerate(lengths):
        for i, (page, slot) in enumerate(where[b][length : length + new]):
            expected[:, page, slot] = torch.stack([keys[b, i], v[b, i]])

    inputs = [x.clone() for x in (q, k, v)]
    with F.check_indices():
        out = F.flash_attn_with_kvcache(
            q, *caches, k, v, cos, sin, ints(place, lengths), **given, rotary_interleaved=interleaved, **options
        )
    assert all(map(torch.equal, inputs, (q, k, v)))
    torch.testing.assert_close(caches, expected, equal_nan=True)
    held = [places[pad : length + new] for places, pad, length in zip(where, pads, lengths, strict=True)]
    sequences = [torch.stack([caches[:, page, slot] for page, slot in places], 1) for places in held]
    assert_decodes([out], turned(q, bool(options)), sequences, **options)


@routes([HALF])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cache_seqlens": [3, 2**31 - 1]}, r"cache_seqlens\[1\] must be from 0 to 14 .*, not 2147483647"),
        ({"cache_seqlens": [3, -7]}, r"cache_seqlens\[1\] must be from 0 to 14 .*, not -7"),
        ({"cache_batch_idx": [0, 2]}, r"cache_batch_idx\[1\] must be from 0 to 1 .*, not 2"),
        ({"cache_leftpad": [0, -99], "cache_seqlens": [3, 16]}, r"cache_seqlens\[1\] must be from 0 to 14"),
        ({"block_table": [[0], [-1]]}, r"block_table\[1, 0\] must be from 0 to 1 .*, not -1"),
        ({"block_table": [[0], [2**30]]}, r"block_table\[1, 0\] must be from 0 to 1"),
    ],
)
def test_bad_indices_stay_inside(monkeypatch, place, change, message):
    """The second sequence's are bad: it must write nothing, read none of the NaN around, and leave the first alone."""
    (k_cache, k_intact), (v_cache, v_intact) = (loops.guarded(randn(place, 2, 16, 1, 16)) for _ in range(2))
    q, k, v = (randn(place, 2, 2, 1, 16) for _ in range(3))
    rotary = [loops.guarded(x)[0] for x in (torch.ones(16, 8).to(*place), torch.zeros(16, 8).to(*place))]
    given = {name: ints(place, values) for name, values in {"cache_seqlens": [3, 5], **change}.items()}
    expected = torch.stack([k_cache, v_cache])
    with F.check_indices(), pytest.raises(ValueError, match=message):
        F.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, *rotary, **given)
    assert torch.equal(torch.stack([k_cache, v_cache]), expected)
    loops.unchecked(monkeypatch)
    out = F.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, *rotary, **given)
    expected[:, 0, 3:5] = torch.stack([k[0], v[0]])
    assert torch.equal(torch.stack([k_cache, v_cache]), expected) and k_intact() and v_intact()
    assert out.isfinite().all()
    assert_decodes([out[:1]], q[:1], [expected[:, 0, :5]])


def zeros(*shape, dtype=torch.float16):
    return torch.zeros(shape, dtype=dtype, device=HALF[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v": None}, "v must be a tensor, not NoneType"),
        ({"v": zeros(2, 2, 1, 16)}, r"v must have shape \[2, 1, 1, 16\], not \[2, 2, 1, 16\]"),
        ({"cache_seqlens": None}, "cache_seqlens must say where"),
        ({"cache_seqlens": ints(HALF, [1])}, r"cache_seqlens must have shape \[2\], not \[1\]"),
        ({"cache_leftpad": zeros(2, dtype=torch.int16)}, "cache_leftpad must have dtype torch.int32"),
        (
            {"block_table": ints(HALF, [[0], [1]]), **dict.fromkeys(("k_cache", "v_cache"), zeros(2, 0, 1, 16))},
            "k_cache must have a page size of at least 1, not 0",
        ),
        ({"block_table": ints(HALF, [[0]])}, r"block_table must have shape \[2, at least 1\], not \[1, 1\]"),
        ({"rotary_cos": zeros(24, 8)}, "rotary_sin must be a tensor"),
        ({"rotary_cos": zeros(24, 9), "rotary_sin": zeros(24, 9)}, r"rotary_cos must have shape .*, not \[24, 9\]"),
        ({"q": zeros(3, 1, 2, 16)}, "k_cache must have a row for each of the 3 sequences of q, not 2"),
        ({"num_splits": -1}, "num_splits must be an int from 0 up, not -1"),
    ],
)
def test_bad_arguments_write_nothing(change, message):
    cache, new = zeros(2, 24, 1, 16), zeros(2, 1, 1, 16) + 1
    given = {"q": zeros(2, 1, 2, 16), "k_cache": cache, "v_cache": cache, "k": new, "v": new, "cache_seqlens": 1}
    with pytest.raises((ValueError, TypeError), match=message):
        F.flash_attn_with_kvcache(**given | change)
    assert not cache.any()


@needs_gpu
def test_a_deterministic_decode_ignores_the_rest_of_the_batch():
    lengths = [3000, *[4000, 17] * 40]
    q, sequences = randn(HALF, len(lengths), 1, 4, 64), history(HALF, lengths, 1, 64)
    k, v, table = loops.paged(HALF, sequences, 16, max(lengths) // 16 + 1, 1, 64)
    seqlens, narrow = ints(HALF, lengths), table[:1, : lengths[0] // 16 + 1]
    torch.use_deterministic_algorithms(True)
    try:
        alone = F.flash_attn_with_kvcache(q[:1], k, v, cache_seqlens=seqlens[:1], block_table=narrow)
        among = F.flash_attn_with_kvcache(q, k, v, cache_seqlens=seqlens, block_table=table)
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(alone, among[:1])
