"""Proves that a result is one softmax over several chunks of keys, however the chunks' parts are merged.

Each chunk c has a sum Z(c) of exp(logit) and a sum N(c) of exp(logit) * v. Whatever is computed from those and from
maxima is a rational function of them, or the logarithm of one. The result must be sum(N) / sum(Z), with each maximum
left arbitrary, which also proves its gradient. Both sides are evaluated at one random point of a prime field, where
unequal functions of this size agree with a probability under 2 ** -100.

A row that sees no key of a chunk has a maximum of -inf there, and a sum of 0. Subtracting the one or dividing by the
other gives NaN. So each value knows when it vanishes, and the proof lists the cases in which the source gives NaN.
"""

import math
import random
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from attnfuse.ir.attention import HIDDEN, SUNK
from attnfuse.ir.build import apply, cast, either, rebuild, where
from attnfuse.ir.expr import FALSE, Expr, const, rounded, transform
from attnfuse.patterns.axes import Index, Run, broadcast, extent, fresh, is_view, leaves, size_expr, through_view, used
from attnfuse.patterns.core import SOFTMAXES, product_reads
from attnfuse.patterns.flow import Flow, Holds
from attnfuse.patterns.integers import Integers
from attnfuse.patterns.lift import Lifter, Read, rule_name
from attnfuse.patterns.masks import finite_fills, is_biased
from attnfuse.patterns.nodes import Stop, arguments, aten_name, example, name, shape
from attnfuse.patterns.normalisation import underflow
from attnfuse.patterns.origins import CATS
from attnfuse.patterns.products import factors, summands
from attnfuse.patterns.sites import is_product

_PRIME = 2**127 - 1
_MAX_DEPTH = 30
_MAX_CHUNKS = 1024  # in one stack
_MAX_CASES = 4096  # in which one value vanishes
_SAME = {"multiply": "mul", "subtract": "sub", "divide": "div", "true_divide": "div", "negative": "neg"}
_SAME |= {"max": "maximum", "clip": "clamp", "clamp_min": "clamp", "masked_fill": "where", "bitwise_not": "logical_not"}
_NOT_ONE_SOFTMAX = "its chunks of keys are not merged into exactly one softmax"


class _TooDeep(Exception):
    """Interrupts a deep recursion. It holds the arguments of a `value` call that must be made first."""


class Keys(NamedTuple):
    axis: Run
    logits: Expr


Cases = frozenset[frozenset[Keys]]  # something holds for a row if, in any one of these sets, it sees no key at all
Spoiled = Sequence[Sequence[Keys]]  # the same, in a fixed order
_ALWAYS: Cases = frozenset([frozenset()])


class Chunk(NamedTuple):
    keys: Keys
    consumer: fx.Node
    v: Read
    rows: list[Run]
    value_channel: Run


class Merged(NamedTuple):
    chunks: list[Chunk]
    scale: float  # of the logits
    spoiled: Spoiled  # the cases in which the source gives NaN, beyond that of a row which sees no key at all
    zero_if_empty: bool
    floor: float  # as of a `Softmax`


@dataclass(frozen=True)
class _Value:
    """A value in the proof: `number`, or `unit` times its logarithm.

    With `keys`, `number` is multiplied by exp(logit).
    """

    number: int
    unit: float | None = None
    keys: Keys | None = None
    vanishes: Cases = frozenset()  # where it is 0, or -inf as a logarithm
    over: frozenset[Keys] = frozenset()  # what it is reduced from
    detached: bool = False  # whether no gradient passes: with `keys` to the scores, and else to anything


class _Empty(NamedTuple):
    """The test whether a value vanishes, or else its opposite."""

    value: _Value
    holds: bool


def hidden(logits: Expr) -> Expr:
    """Returns the predicate that says where a logit is -inf, whatever its score."""
    if not logits.has("product"):
        loaded = any(x.dtype.is_floating_point for x in logits.find("load"))
        infinite = loaded or logits.has("log") or any(math.isinf(x.value) for x in logits.find("const"))
        return apply("eq", torch.bool, logits, const(-math.inf, logits.dtype)) if infinite else FALSE
    if logits.op == "where" and not logits.args[0].has("product"):
        return where(logits.args[0], *map(hidden, logits.args[1:]))
    if logits.op == "sub" and not logits.args[1].has("product"):
        return either(hidden(logits.args[0]), hidden(apply("neg", logits.dtype, logits.args[1])))
    if logits.op in ("add", "cast", "sub", "mul", "div", "minimum", "clamp_max"):
        return either(*(hidden(x) for x in logits.args if logits.op in ("add", "minimum") or x.has("product")))
    return FALSE


def _least(cases: Iterable[frozenset[Keys]]) -> Cases:
    found = set(cases)
    if len(found) > _MAX_CASES:
        raise Stop("there are too many ways for its chunks of keys to be empty")
    return frozenset(case for case in found if not any(other < case for other in found))


def _in_both(a: Cases, b: Cases) -> Cases:
    return _least(x | y for x in a for y in b)


def _fills(chunks: Iterable[Keys]) -> set[float]:
    """Returns the finite numbers that these chunks fill hidden logits with."""
    return {fill for keys in chunks for fill in finite_fills(keys.logits)}


def _is_few(size: sympy.Expr) -> bool:
    return bool(size.is_Integer and size <= _MAX_CHUNKS)


def _is_finite(x: Any) -> bool:
    return isinstance(x, float) and math.isfinite(x)


def _is_a_mask(x: Any) -> bool:
    """Returns whether `x` is an expression that is either 0 or 1."""
    return isinstance(x, Expr) and x.op == "where" and {arg.is_const and arg.value + 1 for arg in x.args[1:]} == {1, 2}


class _Proof:
    def __init__(self, lifter: Lifter, flows: dict[fx.Node, Flow], keys: dict[sympy.Expr, Run]) -> None:
        self.lifter, self.flows, self.keys = lifter, flows, keys
        self.chunks: dict[tuple[Keys, Read], Chunk] = {}
        self.spoiled: Cases = frozenset()
        self.scale: float | None = None  # `number` stands for exponentials of the logits times this
        self.floor = -math.inf  # under the maxima
        self.guarded: list[_Value] = []  # sums that are kept from 0
        self.guards_maxima = False  # whether one is kept from -inf by a test
        self.takes_logarithms = False
        self._maxima: dict[frozenset[Keys], set[int]] = {}
        self._atoms: dict[tuple, int] = {}
        self._met: list[Keys] = []  # those of which a row may see none
        self._random = random.Random(0)
        self._done: dict[tuple, Any] = {}
        self._depth = 0

    def atom(self, *label: Hashable) -> int:
        return self._atoms.setdefault(label, self._random.randrange(2, _PRIME))

    def value(self, read: Read, key: Run = ()) -> Any:
        """Evaluates what is read, to a `_Value`, an `_Empty`, a float, or an expression that has nothing to do with
        the scores.
        """
        memo = read.node, read.at, self.lifter.memory.last_write(read.node, read.time)
        if memo not in self._done:
            if self._depth > _MAX_DEPTH:
                raise _TooDeep(read, key)
            self._depth += 1
            try:
                self._done[memo] = self._value(read, key)
            finally:
                self._depth -= 1
        return self._done[memo]

    def result(self, read: Read) -> Any:
        """Does what `value` does, but takes a long loop in stretches that Python's stack can hold."""
        work: list[tuple] = [(read, ())]
        while work:
            try:
                self.value(*work[-1])
                work.pop()
            except _TooDeep as deeper:
                work.append(deeper.args)
        return self.value(read)

    def _value(self, read: Read, key: Run) -> Any:
        lifter = self.lifter
        flow = self.flows.get(lifter.memory.holder(read.node, read.time) or read.node)
        if flow is None or (flow.holds == Holds.SCORES and not flow.shifted):
            lifter.key = key
            expr = lifter.value(read)
            if expr.has("product"):
                return _Value(1, 1.0, Keys(key, expr))
            return float(expr.value) if expr.is_const and expr.dtype != torch.bool else expr
        node, time = lifter.step(read)
        lifter.spine |= {node, read.node}
        if is_view(node):
            source, at = through_view(node, read.at)
            if example(source).is_floating_point() != example(node).is_floating_point():
                raise Stop(_NOT_ONE_SOFTMAX)
            found = self.value(lifter.read(node, source, at)._replace(time=time), key)
        elif is_product(node):
            found = (self._attend if node in flow.sources else self._weighted_sum)(node, read.at)
        elif aten_name(node) in ("stack", *CATS):
            found = self._piece(node, read.at, key)
        elif rule_name(node) in ("sum", "amax", "max[0]", "logsumexp", "log_softmax", *SOFTMAXES):
            found = self._reduction(node, read.at, key)
        else:
            found = self._pointwise(node, read.at, key)
        if not (lifter.cuts_gradient(node) and isinstance(found, _Value)):
            return found
        return replace(found, detached=True) if found.keys else self._detached(found)

    def _detached(self, x: _Value) -> _Value:
        """Returns the detached form of a value. Its gradient differs, so it becomes another unknown."""
        found = x if x.detached else replace(x, number=self.atom("detached", x.number), detached=True)
        if x.number in self._maxima.get(x.over, ()):
            self._maxima[x.over].add(found.number)
        return found

    def _axis(self, at: Sequence[Index], size: sympy.Expr) -> Run:
        """Returns the key axis of a chunk.

        Chunks of one size share theirs, so that equal logits are equal expressions.
        """
        key = leaves(self.keys.setdefault(size, fresh(size)))
        if not set(used(at)).isdisjoint(used(self.keys.values())):
            raise Stop("it reduces over another axis than the keys")
        return key

    def _attend(self, node: fx.Node, at: Sequence[Index]) -> _Value:
        given, steps = arguments(node), summands(node)
        reads, key, own = product_reads(self.lifter, node, at, lambda _, size: self._axis(at, size))
        holds = [x in self.flows and self.flows[x].holds == Holds.WEIGHTS for x in factors(node)]
        if sum(holds) != 1 or len(set(key)) < len(key) or len(steps) > 1 or given.get("bias") is not None:
            raise Stop(_NOT_ONE_SOFTMAX)
        side = holds.index(True)
        keys = self._keyed(weights := self.value(reads[side], key), False)
        chunk = Chunk(keys, node, reads[1 - side], own[side], own[1 - side][-1] if own[1 - side] else ())
        self.chunks.setdefault((keys, chunk.v), chunk)
        self.lifter.spine.update(steps, (step.args[side] for step in steps[-1:]))  # type: ignore[misc]
        found = _Value(weights.number * self.atom("N", keys, chunk.v) % _PRIME)
        if "beta" not in given:
            return found
        alpha, beta, addend = (self._operand(node, given[n], at, ()) for n in ("alpha", "beta", "self"))
        return self._add(self._mul(found, alpha), self._mul(addend, beta) if beta != 0 else 0.0)

    def _weighted_sum(self, node: fx.Node, at: Sequence[Index]) -> _Value:
        """Evaluates a product that sums over the chunks, or over nothing."""
        reads, summed, _ = product_reads(self.lifter, node, at, lambda _, size: fresh(size))
        if aten_name(node) not in ("einsum", "matmul", "bmm") or len(summed) > 1 or not _is_few(extent(summed)):
            raise Stop(_NOT_ONE_SOFTMAX)

        def term(place: int) -> Any:
            pair = (x._replace(at=tuple(const(place) if i == summed != () else i for i in x.at)) for x in reads)
            return self._mul(*map(self.value, pair))

        return self._number(reduce(self._add, map(term, range(extent(summed)))))

    def _piece(self, node: fx.Node, at: Sequence[Index], key: Run) -> Any:
        pieces, dim = arguments(node).values()
        dim, stacked = dim % len(at), aten_name(node) == "stack"
        place = at[dim] or const(0)
        if not (isinstance(place, Expr) and place.is_const and (stacked or len(pieces) == shape(node)[dim])):
            raise Stop(_NOT_ONE_SOFTMAX)
        if not stacked and any(shape(piece)[dim] != 1 for piece in pieces):
            raise Stop(_NOT_ONE_SOFTMAX)
        rest = [*at[:dim], *[()] * (not stacked), *at[dim + 1 :]]
        return self.value(self.lifter.read(node, pieces[place.value], rest), key)

    def _reduction(self, node: fx.Node, at: Sequence[Index], key: Run) -> _Value:
        call = node if aten_name(node) else node.all_input_nodes[0]
        given, op = arguments(call), aten_name(call)
        source, dims = given["self"], [given["dim"]] if isinstance(given.get("dim"), int) else given.get("dim") or []
        if len(dims) != 1 or not shape(source) or source not in self.flows or op == "_safe_softmax":
            raise Stop(_NOT_ONE_SOFTMAX)
        dim, size = dims[0] % len(shape(source)), shape(source)[dims[0]]
        before, after = at[:dim], at[dim + given.get("keepdim", True) :]
        self.lifter.spine.add(call)

        def term(place: Index, key: Run) -> Any:
            return self.value(self.lifter.read(call, source, [*before, place, *after]), key)

        if self.flows[source].holds != Holds.ROWS:
            axis = self._axis([*before, *after], size)
            terms = [term(axis, axis)]
        elif _is_few(size):
            terms = [term(const(place), ()) for place in range(int(size))]
        else:
            raise Stop(_NOT_ONE_SOFTMAX)
        if op in ("amax", "max"):
            return self._maximum(*(self._top(x) if getattr(x, "keys", None) else x for x in terms))
        terms = terms if op == "sum" else [self._exp(x) for x in terms]
        total = reduce(self._add, (self._total(x) if getattr(x, "keys", None) else x for x in terms), 0.0)
        if op in ("sum", "logsumexp"):
            return self._number(total) if op == "sum" else self._log(total)
        share = self._mul(self._exp(term(at[dim], key)), self._inverse(self._number(total)))
        return self._log(share) if op == "log_softmax" else share

    def _keyed(self, x: Any, logarithm: bool) -> Keys:
        if not (isinstance(x, _Value) and x.keys and (x.unit is not None) == logarithm):
            raise Stop(_NOT_ONE_SOFTMAX)
        if x.detached and not logarithm:
            raise Stop("it stops the gradient of the scores")
        return x.keys

    def _empty(self, keys: Keys) -> Cases:
        """Returns the cases in which a row sees none of these keys.

        There are none if all rows surely see the first or the last.
        """
        test, decide = hidden(keys.logits), Integers(lambda axis: axis.size).decide

        def at(place: Callable[[Any], Expr]) -> Expr:
            own = {x: place(x.value) for x in test.find("index") if set(leaves([x.value])) <= set(keys.axis)}
            return transform(test, lambda node, args: own.get(node) or decide(rebuild(node, args)))

        sees = FALSE in (at(lambda _: const(0)), at(lambda axis: size_expr(axis.size - 1)))
        self._met += [keys] * (not sees)
        return frozenset() if sees else frozenset([frozenset([keys])])

    def _top(self, x: _Value) -> _Value:
        keys = self._keyed(x, True)
        top, over = self.atom("top", keys), frozenset([keys])
        self._maxima.setdefault(over, set()).add(top)
        found = _Value(x.number * top % _PRIME, x.unit, None, _least(x.vanishes | self._empty(keys)), over)
        return replace(self._detached(found), detached=x.number == 1) if x.detached else found

    def _total(self, x: _Value) -> _Value:
        keys = self._keyed(x, False)
        number = x.number * self.atom("Z", keys) % _PRIME
        return _Value(number, None, None, _least(x.vanishes | self._empty(keys)), frozenset([keys]))

    def _maximum(self, *given: Any) -> _Value:
        floors, terms = [x for x in given if isinstance(x, float)], [x for x in given if not isinstance(x, float)]
        if not terms or any(not floor <= HIDDEN for floor in floors):
            raise Stop("its maximum does not start from -inf, nor from a number so low that it hides a key")
        terms = [self._logarithm(x, getattr(terms[0], "unit", None)) for x in terms]
        if any(x.keys for x in terms):
            raise Stop(_NOT_ONE_SOFTMAX)
        self.floor = max([self.floor, *floors])
        numbers, over = frozenset(x.number for x in terms), frozenset().union(*(x.over for x in terms))
        number = self.atom("maximum", numbers) if len(numbers) > 1 else terms[0].number
        if all(x.number in self._maxima.get(x.over, ()) for x in terms):
            self._maxima.setdefault(over, set()).add(number)
        cases = frozenset() if any(map(_is_finite, floors)) else reduce(_in_both, (x.vanishes for x in terms))
        return _Value(number, terms[0].unit, None, cases, over, all(x.detached for x in terms))

    def _operand(self, node: fx.Node, arg: Any, at: Sequence[Index], key: Run) -> Any:
        if isinstance(example(arg), torch.Tensor):
            return self.value(self.lifter.read(node, arg, broadcast(node, arg, at)), key)
        return float(arg) if isinstance(arg, int | float) else arg

    def _pointwise(self, node: fx.Node, at: Sequence[Index], key: Run) -> Any:
        op = _SAME.get(aten_name(node), aten_name(node))
        if not op or not isinstance(example(node), torch.Tensor) or ("dim" in (given := arguments(node))):
            raise Stop(f"`{name(node)}` is no step in merging chunks of keys")
        x = {n: self._operand(node, arg, at, key) for n, arg in given.items()}
        x |= {n: cast(y, example(node).dtype) for n, y in x.items() if op == "mul" and isinstance(y, Expr)}
        a: Any = x.get("self")
        b: Any = x.get("other")
        dtype = example(node).dtype
        match op:
            case "add" if x["alpha"] == 1 and _is_finite(b) and 0 < b <= torch.finfo(dtype).eps / 2:
                return self._bounded(a, b, dtype)  # which no sum of 1 or more feels
            case "add" | "sub" if x["alpha"] == 1:
                return self._add(a, b if op == "add" else self._negative(b))
            case "rsub" if x["alpha"] == 1:
                return self._add(b, self._negative(a))
            case "neg":
                return self._negative(a)
            case "mul" if any(map(_is_a_mask, (a, b))):
                weights, mask = sorted(x.values(), key=_is_a_mask)
                return self._zeroed(mask.args[0], *(weights if side.value else 0.0 for side in mask.args[1:]))
            case "mul":
                return self._mul(a, b)
            case "div" if x.get("rounding_mode") is None:
                return self._mul(a, 1 / b if _is_finite(b) and b else self._inverse(self._number(b)))
            case "reciprocal":
                return self._inverse(self._number(a))
            case "addcmul" if x["value"] == 1:
                return self._add(a, self._mul(x["tensor1"], x["tensor2"]))
            case "lerp":
                return self._add(a, self._mul(x["weight"], self._add(x["end"], self._negative(a))))
            case "exp" | "exp2":
                return self._exp(a, math.log(2) if op == "exp2" else 1.0)
            case "log" | "log2" | "log1p":
                return self._log(self._add(a, 1.0) if op == "log1p" else a, math.log(2) if op == "log2" else 1.0)
            case "logaddexp" | "logaddexp2":
                base = math.log(2) if op == "logaddexp2" else 1.0
                return self._log(self._add(self._exp(a, base), self._exp(b, base)), base)
            case "softplus" if x["beta"] == 1 and x["threshold"] >= 20 and dtype.itemsize < 8:
                return self._log(self._add(self._exp(a), 1.0))
            case "sigmoid" | "log_sigmoid":
                share = self._mul(self._exp(a), self._inverse(self._add(self._exp(a), 1.0)))
                return share if op == "sigmoid" else self._log(share)
            case "maximum" if b is not None:
                return self._at_least(a, b, dtype)
            case "clamp" if x.get("max") is None:
                return self._at_least(a, x["min"], dtype)
            case "copy":
                return x["src"]
        return self._guard(op, x, dtype)

    def _guard(self, op: str, x: dict[str, Any], dtype: torch.dtype) -> Any:
        """Evaluates a test of whether a row has seen a key, or the replacement of a value in the rows that have not."""
        a = x.get("self")
        if op == "logical_not" and isinstance(a, _Empty):
            return a._replace(holds=not a.holds)
        if isinstance(a, _Value) and not a.keys:
            tests = ("eq", "ne") if self.spoiled else ("eq", "ne", "gt")  # which would also replace a NaN
            if op in tests and x["other"] == (0 if a.unit is None else -math.inf):
                return _Empty(a, op == "eq")
            if op in ("isinf", "isneginf", "isfinite") and a.unit is not None:
                return _Empty(a, op != "isfinite")
            if op == "nan_to_num" and a.number in self._maxima.get(a.over, ()) and not math.isinf(x["neginf"] or 0):
                return self._kept_finite(a)
        if op != "where":
            raise Stop(f"`{op}` is no step in merging chunks of keys")
        test, *branches = (x[n] for n in (("mask", "value", "self") if "mask" in x else ("condition", "self", "other")))
        if isinstance(test, _Empty):
            stand_in, kept = branches if test.holds else branches[::-1]
            if _is_finite(stand_in) and kept == test.value:
                if kept.number in self._maxima.get(kept.over, ()):
                    return self._kept_finite(kept)
                if kept.unit is None and stand_in >= torch.finfo(dtype).tiny:
                    return self._kept_from_zero(kept)
        elif isinstance(test, Expr) and 0.0 in branches and not self.spoiled:  # whose NaN it could replace
            return self._zeroed(test, *branches)
        raise Stop(_NOT_ONE_SOFTMAX)

    def _zeroed(self, test: Expr, *branches: Any) -> _Value:
        """Evaluates weights that are set to 0 on one side of a test."""
        kept = branches[branches[0] == 0]
        axis, logits = self._keyed(kept, False)
        logits = where(test, *(logits if x is kept else const(-math.inf, logits.dtype) for x in branches))
        return replace(kept, keys=Keys(axis, logits))

    def _at_least(self, a: Any, b: Any, dtype: torch.dtype) -> _Value:
        for total, limit in ((a, b), (b, a)):
            if isinstance(total, _Value) and total.unit is None:
                return self._bounded(total, limit, dtype)
        return self._maximum(a, b)

    def _bounded(self, total: Any, limit: Any, dtype: torch.dtype) -> _Value:
        """Evaluates a sum of weights with a lower limit, which has no effect if the row sees a key and its best
        weight is 1.
        """
        exact = sum(self.atom("Z", keys) for keys in self._number(total).over) % _PRIME
        shifted = any(total.number * top % _PRIME == exact for top in self._maxima.get(total.over, ()))
        if not (shifted and _is_finite(limit) and limit < 1) or 0 < rounded(limit, dtype) < torch.finfo(dtype).tiny:
            raise Stop("the limit on the sum of its weights may take effect")
        return self._kept_from_zero(total) if rounded(limit, dtype) > 0 else total

    def _kept_finite(self, top: _Value) -> _Value:
        self.guards_maxima = True
        return replace(top, vanishes=frozenset())

    def _kept_from_zero(self, total: _Value) -> _Value:
        self.guarded.append(total)
        return replace(total, vanishes=frozenset())

    def _number(self, x: Any) -> _Value:
        if _is_finite(x):
            top, bottom = x.as_integer_ratio()
            return _Value(top * pow(bottom, -1, _PRIME) % _PRIME, vanishes=frozenset() if x else _ALWAYS, detached=True)
        if not isinstance(x, _Value) or x.unit is not None:
            raise Stop(_NOT_ONE_SOFTMAX)
        return x

    def _logarithm(self, x: Any, unit: float | None) -> _Value:
        if isinstance(x, float) and x == -math.inf:
            return _Value(0, unit, vanishes=_ALWAYS, detached=True)
        if isinstance(x, float) and (x == 0 or x <= HIDDEN):
            return _Value(self.atom("exp", x) if x else 1, unit, detached=True)
        if not (isinstance(x, _Value) and x.unit and unit and math.isclose(x.unit, unit, rel_tol=1e-12)):
            raise Stop(_NOT_ONE_SOFTMAX)
        return x

    def _times(self, a: _Value, b: _Value) -> _Value:
        if a.keys and b.keys:
            raise Stop(_NOT_ONE_SOFTMAX)
        number, vanishes = a.number * b.number % _PRIME, _least(a.vanishes | b.vanishes)
        detached = all(x.detached for x in (a, b) if x.keys or not (a.keys or b.keys))
        return _Value(number, a.unit, a.keys or b.keys, vanishes, a.over | b.over, detached)

    def _inverse(self, x: _Value) -> _Value:
        if x.keys or not x.number:
            raise Stop(_NOT_ONE_SOFTMAX)
        self.spoiled = _least(self.spoiled | x.vanishes)
        return _Value(pow(x.number, -1, _PRIME), x.unit, over=x.over, detached=x.detached)

    def _negative(self, x: Any) -> Any:
        if isinstance(x, Expr):
            return apply("neg", x.dtype, x)
        return self._inverse(x) if getattr(x, "unit", None) else self._mul(x, -1.0)

    def _mul(self, a: Any, b: Any) -> Any:
        if isinstance(a, float) and isinstance(b, float):
            return a * b
        for x, factor in ((a, b), (b, a)):
            if isinstance(x, _Value) and x.unit and _is_finite(factor) and factor > 0:
                return replace(x, unit=x.unit * factor)
        return self._times(self._number(a), self._number(b))

    def _add(self, a: Any, b: Any) -> Any:
        for x, other in ((a, b), (b, a)):
            if isinstance(x, _Value) and x.unit == 1 and x.keys and x.over and isinstance(other, Expr):
                # A bias that comes after the shift, and is this low, leaves no weight even in a row with no other key.
                lowest, logits = const(-math.inf, other.dtype), x.keys.logits
                bias = where(apply("le", torch.bool, other, const(SUNK, torch.float32)), lowest, other)
                logits = apply("add", logits.dtype, logits, cast(bias, logits.dtype))
                return replace(x, keys=x.keys._replace(logits=logits))
            if isinstance(x, _Value) and x.unit:
                return self._times(x, self._logarithm(other, x.unit))
        a, b = self._number(a), self._number(b)
        if a.keys or b.keys:
            raise Stop(_NOT_ONE_SOFTMAX)
        number, vanishes = (a.number + b.number) % _PRIME, _in_both(a.vanishes, b.vanishes)
        return _Value(number, None, None, vanishes, a.over | b.over, a.detached and b.detached)

    def _exp(self, x: Any, base: float = 1.0) -> _Value:
        """Evaluates an exponential. `base` is the natural logarithm of its base."""
        if isinstance(x, _Value) and x.unit:
            self.scale = self.scale or x.unit * base
        return replace(self._logarithm(x, (self.scale or 1.0) / base), unit=None)

    def _log(self, x: Any, base: float = 1.0) -> _Value:
        self.takes_logarithms = True
        return replace(self._number(x), unit=(self.scale or 1.0) / base)

    def conclusion(self, result: Any) -> Merged:
        keys = [chunk.keys for chunk in self.chunks.values()]
        sums, products = sum(self.atom("Z", x) for x in keys), sum(self.atom("N", *x) for x in self.chunks)
        if not keys or self._number(result).keys or (result.number * sums - products) % _PRIME:
            detached = any(label[0] == "detached" for label in self._atoms)
            raise Stop(_NOT_ONE_SOFTMAX + ", with its gradient" * detached)
        fills, tops = _fills(keys), [label[1] for label in self._atoms if label[0] == "top"]
        shifted = bool(tops) or self.takes_logarithms
        guarded = [total for total in self.guarded if total.vanishes or not shifted]
        if any(not total.over >= set(keys) for total in guarded):
            raise Stop("it keeps from 0 the sum of the weights of only some keys")
        if (scale := self.scale or 1.0) > 1 + 1e-6:
            raise Stop("its scores are scaled up after their shift, which could overflow a fill")
        biased = any(is_biased(x.logits) for x in keys)
        if self.takes_logarithms and (fills or biased):
            raise Stop("a finite fill or a bias could round the count of keys out of its log-sum-exps")
        if self.floor > max(torch.finfo(x.logits.dtype).min for x in keys) and (
            min(fills, default=0) < self.floor or (biased and self.guarded)
        ):
            raise Stop("a fill or a bias may lie under the floor of its maximum")
        if tops and not fills <= _fills(tops):
            raise Stop("its maximum is taken before a finite fill")
        if tops and self.guarded and biased and not any(is_biased(x.logits) for x in tops):
            raise Stop("its maximum is taken before a bias, under which a row that is kept from NaN may underflow")
        floor = -math.inf if shifted else underflow(keys[0].logits.dtype)
        cases = (case for case in self.spoiled if guarded or not case >= set(keys))
        spoiled = [[self._met[at] for at in case] for case in sorted(sorted(map(self._met.index, x)) for x in cases)]
        # Logits may also be -inf in ways that `hidden` does not see, as by an overflow.
        zeroed = (self.guards_maxima or self.floor > -math.inf) and any(x.over >= set(keys) for x in self.guarded)
        return Merged(list(self.chunks.values()), scale, spoiled, bool(guarded) or zeroed, floor)


def prove(lifter: Lifter, flows: dict[fx.Node, Flow], read: Read) -> Merged:
    """Returns the chunks of the one softmax that gives what is read, and raises `Stop` if there is none."""
    keys: dict[sympy.Expr, Run] = {}

    def splits() -> int:
        return sum(axis.whole is not None for axis in (*used([*read.at, *keys.values()]), *lifter.inner_axes()))

    while True:  # where a reshape splits an axis, equal elements may have been given unequal indices
        before, proof = splits(), _Proof(lifter, flows, keys)
        lifter.done.clear()
        at = tuple(i if isinstance(i, Expr) else leaves(i) for i in read.at)
        result = proof.result(read._replace(at=at))
        if splits() == before:
            return proof.conclusion(result)
