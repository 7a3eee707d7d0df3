"""The result that every kernel must give, with the scores written out."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from attnfuse.ir import dropout, fp8
from attnfuse.ir.attention import SUNK, Attention, Descales
from attnfuse.ir.build import apply, both, rebuild
from attnfuse.ir.evaluate import Evaluator, cache_indices, visible
from attnfuse.ir.expr import CHANNEL, KEY, QUERY, Expr, const, count, index, make, number, transform
from attnfuse.ir.layout import Cache
from attnfuse.ir.operands import Operands

Results = tuple[Tensor, Tensor | None]  # the output, and the log-sum-exp if it is wanted
# Of a dense description, q, k and v, its evaluator, the weights that dropout keeps, and whether the second is wanted.
Dense = Callable[[Attention, Sequence[Tensor], Evaluator, Tensor | None, bool], Results]


def product(a: Tensor, b: Tensor) -> Tensor:
    """Computes a @ b in at least fp32. It uses einsum, because matmul would copy a b that is broadcast."""
    wide = torch.promote_types(a.dtype, torch.float32)
    return torch.einsum("...ic,...cj->...ij", a.to(wide), b.to(wide))


def logits_of(attention: Attention, q: Tensor, k: Tensor, evaluate: Evaluator) -> Tensor:
    """Returns the logits, with -inf for hidden keys, and any sink as one more key."""
    shape, score = evaluate.shape, product(q, k.mT)
    if second := attention.second:
        score = score + product(evaluate.tensors[second.q], evaluate.tensors[second.k].mT)

    def with_sink(logits: Tensor) -> Tensor:
        logits = logits.to(score.dtype).expand(shape)
        if attention.sink is None:
            return logits
        return torch.cat([logits, evaluate(attention.sink).to(score.dtype).expand(*shape[:-1], 1)], -1)

    logits = with_sink(torch.where(evaluate(visible(attention.mask)), evaluate(attention.shown, score), -math.inf))
    if attention.repair is None:
        return logits
    best = logits.amax(-1, keepdim=True)
    if attention.repair == "mean":
        return logits.masked_fill(best == -math.inf, 0.0)
    return torch.where(best <= SUNK, with_sink(evaluate(attention.logits, score, True)), logits)


def softmax(attention: Attention, q: Tensor, k: Tensor, evaluate: Evaluator, with_lse: bool) -> Results:
    """Returns the weights before dropout, and the log-sum-exp if it is wanted, which is -inf in a row with no key."""
    logits = logits_of(attention, q, k, evaluate)
    empty = (logits == -math.inf).all(-1, keepdim=True) & attention.zero_if_empty
    logits = logits.masked_fill(empty, 0.0)
    weights = logits.softmax(-1).masked_fill(empty, 0.0)[..., : evaluate.shape[-1]]
    if attention.muted is not None:
        weights = weights.masked_fill(evaluate(attention.muted), 0.0)
    return weights, logits.logsumexp(-1).masked_fill(empty[..., 0], -math.inf) if with_lse else None


def largest(attention: Attention, given: Operands) -> Tensor:
    """Each row's best logit."""

    def best(attention: Attention, qkv: Sequence[Tensor], evaluate: Evaluator, *_: Any) -> Results:
        q, k, v = qkv
        return v.new_zeros(*q.shape[:-1], v.shape[-1]), logits_of(attention, q, k, evaluate).amax(-1)

    with torch.no_grad():
        return attend(attention, given, True, False, best)[1]  # type: ignore[return-value]


def written_out(
    attention: Attention, qkv: Sequence[Tensor], evaluate: Evaluator, kept: Tensor | None, with_lse: bool
) -> Results:
    """Computes a dense attention. `kept` marks the weights that dropout keeps, and without it PyTorch draws its own."""
    q, k, v = qkv
    weights, lse = softmax(attention, q, k, evaluate, with_lse)
    if attention.dropout and kept is not None:
        weights = torch.where(kept, weights * evaluate(dropout.scale(attention.dropout)), 0.0)
    elif attention.dropout:
        weights = torch.nn.functional.dropout(weights, attention.dropout.value)
    return product(weights, v).to(v.dtype), lse


def _nothing(q: Tensor, k: Tensor, v: Tensor) -> Results:
    """Returns the results of rows that see no key. It reads no operand, yet gives each a gradient of zeros."""
    wide = torch.promote_types(q.dtype, torch.float32)
    zero = q[..., :0].to(wide).sum() + k[..., :0].to(wide).sum() + v[..., :0].to(wide).sum()
    return zero.to(fp8.result_dtype(q.dtype, v.dtype)).expand(*q.shape[:-1], v.shape[-1]), (zero - math.inf).expand(
        q.shape[:-1]
    )


def _mapped(attention: Attention, leaves: Mapping[Expr, Expr]) -> Attention:
    return attention.map(lambda expr: transform(expr, lambda node, args: leaves.get(node) or rebuild(node, args)))


def _substituted(attention: Attention, leaves: Mapping[Expr, Expr]) -> Attention:
    """A dense description, with other expressions in the place of these leaves."""
    return _mapped(replace(attention, varlen=None, cache=None), leaves)


def with_scalars_read(attention: Attention, tensors: Sequence[Tensor]) -> Attention:
    """Returns the description with constants in the place of the captured tensors that hold one number each."""
    scalars = {x: const(tensors[x.value].item(), x.dtype) for x in attention.leaves if x.op == "load" and not x.args}
    return _mapped(attention, scalars) if scalars else attention


def of_one_sequence(
    attention: Attention, shape: Sequence[int], sizes: Sequence[int], sequence: int | None
) -> Attention:
    """The dense description for scores of this `shape`. With None for `sequence`, they are those of a whole batch."""
    numbers = {count(axis): shape[axis] for axis in (QUERY, KEY)}
    numbers |= {leaf: number(leaf, sizes) for leaf in attention.leaves if leaf.op == "value"}
    leaves = {leaf: const(n, leaf.dtype) for leaf, n in numbers.items() if not isinstance(n, torch.SymInt)}
    return _substituted(attention, leaves if sequence is None else leaves | {index(0): const(sequence)})


def pieces(offsets: Tensor, total: int) -> list[int]:
    """Returns the number of tokens before the first sequence, in each sequence, and after the last."""
    return [stop - start for start, stop in pairwise([0, *offsets.tolist(), total])]


def _behind_the_window(attention: Attention, queries: int, keys: int, sizes: Sequence[int]) -> int:
    """How many leading keys no query sees."""
    if attention.mask.lower is None:
        return 0
    first_row = _substituted(of_one_sequence(attention, (queries, keys), sizes, None), {index(QUERY): const(0)})
    return max(number(first_row.mask.lower or const(0), ()), 0)


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in fp8.FP8 else x


def _dequantised(
    dense: Dense,
    dtype: torch.dtype,
    channels: int,
    attention: Attention,
    qkv: Sequence[Tensor],
    evaluate: Evaluator,
    *rest: Any,
) -> Results:
    """Calls `dense` on dequantised operands, in fp32 or better, for products of this `dtype`.

    Beyond so many `channels`, k holds a second key.
    """
    q, k, v = (x.to(qkv[0].dtype) for x in qkv)
    descales = attention.descales or Descales()

    def times(x: Tensor, factor: Expr | None) -> Tensor:
        if factor is None:
            return x
        own = Evaluator((*evaluate.shape[:-2], *x.shape[:-3:-1]), evaluate.tensors, evaluate.sizes, x.device)
        return (x * own(factor, known={CHANNEL: own(index(QUERY))}).mT).to(dtype).to(x.dtype)

    first = times(k[..., :channels], descales.k)
    k = torch.cat([first, k[..., channels:]], -1) if k.shape[-1] > channels else first
    out, lse = dense(replace(attention, descales=None), (q, k, times(v, descales.v)), evaluate, *rest)
    return out * evaluate(descales.out) if descales.out else out, lse


def _gathered(attention: Attention, given: Operands, queries: Sequence[int]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each sequence's keys, joined to any second ones, and its values. No unused slot is read.

    Keys behind a diagonal window can go, as it counts from the last key. Under another mask zeros take their place.
    """
    (_, k, v, tensors, sizes, _), cache, sequences = given, attention.cache, len(queries)
    assert cache is not None
    capacity = number(cache.capacity, sizes)
    evaluate = Evaluator((sequences, k.shape[1], 1, 1, capacity), tensors, sizes, k.device)
    ends = (evaluate(end).clamp(0, capacity) for end in (cache.first or const(0), cache.stop or cache.capacity))
    firsts, stops = (end.flatten().expand(sequences).tolist() for end in ends)
    pages, slots = (x[:, 0, 0].expand(sequences, capacity) for x in cache_indices(cache, k, evaluate)[-2:])
    for page, slot, first, stop, rows in zip(pages, slots, firsts, stops, queries, strict=True):
        first += (behind := _behind_the_window(attention, rows, stop - first, sizes))
        at = ..., page[first:stop], slot[first:stop], slice(None)
        keys = _widened(k[at])
        values = keys if attention.latent else _widened(v[at])
        keys = torch.cat([keys, tensors[attention.second.k][at]], -1) if attention.second else keys
        if behind and not attention.mask.is_diagonal:
            keys, values = (torch.nn.functional.pad(x, (0, 0, behind, 0)) for x in (keys, values))
        yield keys, values


def joined(attention: Attention, q: Tensor, k: Tensor, evaluate: Evaluator) -> tuple[Tensor, Tensor]:
    """Returns a q and a k whose one product gives the sum of the description's two products."""
    if (second := attention.second) is None:
        return q, k
    q2, k2 = evaluate.tensors[second.q], evaluate.tensors[second.k]
    return torch.cat([q, q2], -1), torch.cat([k, k2.expand(*k.shape[:-1], -1)], -1)


def _by_sequences(attention: Attention, given: Operands, with_lse: bool, dense: Dense) -> Results:
    """Computes a varlen or cached attention sequence by sequence. The batch axes must be (sequence, KV head, group)."""
    (q, k, v, tensors, sizes, _), varlen = given, attention.varlen
    pairs: Iterator[tuple[Tensor, ...]]
    if second := attention.second:
        q = torch.cat([q, tensors[second.q]], -1)
    if varlen:
        lengths = pieces(tensors[varlen.query_offsets], q.shape[-2])
        before, *queries, after = q.split(lengths, -2)
    else:
        queries = list(q.split(1))
    if varlen and varlen.key_offsets is not None:
        keys = torch.cat([k, tensors[second.k].expand(*k.shape[:-1], -1)], -1) if second else k
        key_lengths = pieces(tensors[varlen.key_offsets], k.shape[-2])
        pairs, longest = zip(*(x.split(key_lengths, -2)[1:-1] for x in (keys, v)), strict=True), max(key_lengths[1:-1])
    else:
        pairs, longest = _gathered(attention, given, [x.shape[-2] for x in queries]), attention.keys(v.shape, sizes)
    draws = None
    if attention.dropout:
        draws = dropout.kept(attention.dropout, (*q.shape[:-1], longest), tensors, sizes).split(lengths, -2)[1:]
    parts = []
    for at, (rows, (keys, values)) in enumerate(zip(queries, pairs, strict=True)):
        if 0 in (shape := (*rows.shape[:-1], keys.shape[-2])):
            parts.append(_nothing(rows, keys, values))
            continue
        one, kept = of_one_sequence(attention, shape, sizes, at), draws and draws[at][..., : shape[-1]]
        evaluate = Evaluator(shape, tensors, sizes, q.device)
        parts.append(dense(replace(one, second=None), (rows, keys, values), evaluate, kept, with_lse))  # type: ignore[arg-type]
    if varlen:
        parts = [_nothing(before, k, v), *parts, _nothing(after, k, v)]
    (outs, lses), dim = zip(*parts, strict=True), 3 if varlen else 0
    return torch.cat(outs, dim), torch.cat(lses, dim) if with_lse else None


def _whole(cache: Cache, x: Tensor, evaluate: Evaluator) -> Tensor:
    """Gathers a cache into [*batch, places, channels]. The result is a view where each sequence has its own row."""
    if cache.page is index(0) and cache.slot is index(KEY) and len(x) == 1:
        return x[0].movedim(-3, 0)[: evaluate.shape[0], ..., : evaluate.shape[-1], :]
    return x[cache_indices(cache, x, evaluate)]


def attend(
    attention: Attention, given: Operands, with_lse: bool = False, seeded: bool = True, dense: Dense = written_out
) -> Results:
    """Computes any description, by cutting it into dense ones. The host reads the offsets and lengths to do so."""
    if attention.descales:
        dtype = fp8.working(given.q.dtype)
        given = given._replace(q=given.q.to(torch.promote_types(dtype, torch.float32)))
        dense = partial(_dequantised, dense, dtype, given.k.shape[-1])
    out, lse = _attend(attention, given, with_lse, seeded, dense)
    out = out.to(dtype) if attention.descales else out
    if lse is not None and attention.sink:  # which is all that a row with no key sums
        sink = Evaluator((*lse.shape, 1), given.captured, given.sizes, lse.device)(attention.sink)
        lse = torch.where(lse == -math.inf, sink.to(lse.dtype).expand(*lse.shape, 1)[..., 0], lse)
    return out, lse


def _attend(attention: Attention, given: Operands, with_lse: bool, seeded: bool, dense: Dense) -> Results:
    (q, k, v, tensors, sizes, _), cache = given, attention.cache
    if attention.is_empty(q.shape, v.shape, sizes):
        return _nothing(q, k, v)
    if cache and cache.whole:
        visible_keys = replace(attention, cache=replace(cache, whole=None), logits=attention.shown, shallow=False)
        own = replace(visible_keys, empty_rows="zero", zero_if_empty=True), attention.repairing
        (out, lse), (repaired, repaired_lse) = (_attend(each, given, True, seeded, dense) for each in own)
        assert lse is not None and repaired_lse is not None
        return out.where((lse > SUNK)[..., None], repaired), lse.where(lse > SUNK, repaired_lse)
    shape = (*q.shape[:-1], attention.keys(v.shape, sizes))
    with torch._C._DisableAutocast():
        if attention.varlen or (cache and (cache.first or cache.stop or cache.source)):
            return _by_sequences(attention, given, with_lse, dense)
        evaluate = Evaluator(shape, list(tensors), sizes, q.device)
        if cache:
            k, v = (_whole(cache, x, evaluate) for x in (k, v))
            if second := attention.second:
                evaluate.tensors[second.k] = _whole(cache, tensors[second.k], evaluate)  # type: ignore[index]
        if any(leaf.op in ("count", "value") for leaf in attention.leaves):
            attention = of_one_sequence(attention, shape, sizes, None)
        kept = dropout.kept(attention.dropout, shape, tensors, sizes) if attention.dropout and seeded else None
        return dense(attention, (q, k, v), evaluate, kept, with_lse)


def _tokens(offsets: Tensor, longest: int, total: int) -> Tensor:
    """Returns the positions of each sequence's tokens, as [sequences, longest].

    Beyond a sequence's end they are any valid ones.
    """
    return (offsets[:-1, None] + torch.arange(longest, device=offsets.device)).clamp(0, total - 1)


def signed_weights(attention: Attention, given: Operands) -> Tensor:
    """Returns the weights [sequences, kv heads, group, queries, keys], negative where dropped and zero past a
    sequence's end.
    """
    (q, k, _, tensors, sizes, _), varlen = given, attention.varlen
    shape = (*q.shape[:-1], k.shape[-2])
    if varlen:
        counts = (number(n, sizes) for n in (varlen.sequences, varlen.longest_query, varlen.longest_key))
        shape = (next(counts), *q.shape[1:3], *counts)
    if 0 in (*shape, q.shape[-2], k.shape[-2]):
        return q.new_zeros(shape)
    kept = dropout.kept(attention.dropout, (*q.shape[:-1], shape[-1]), tensors, sizes) if attention.dropout else None
    if varlen:
        assert varlen.key_offsets is not None
        offsets = tensors[varlen.query_offsets], tensors[varlen.key_offsets]
        rows, columns = _tokens(offsets[0], shape[-2], q.shape[-2]), _tokens(offsets[1], shape[-1], k.shape[-2])
        q, k = q[0][:, :, rows].movedim(2, 0), k[0][:, :, columns].movedim(2, 0)
        kept = None if kept is None else kept[0][:, :, rows].movedim(2, 0)
        ends = {axis: make("load", (index(0),), torch.int64, len(tensors) + at) for at, axis in enumerate((QUERY, KEY))}
        tensors = [*tensors, *(x[1:] - x[:-1] for x in offsets)]
        attention = _substituted(attention, {count(axis): end for axis, end in ends.items()})
        inside = both(*(apply("lt", torch.bool, index(axis), end) for axis, end in ends.items()))
        attention = replace(attention, mask=replace(attention.mask, keep=inside))
    with torch._C._DisableAutocast():
        found, _ = softmax(attention, q, k, Evaluator(shape, tensors, sizes, q.device), False)
    return (found if kept is None else torch.where(kept, found, -found)).to(q.dtype)
