"""Joins attentions over chunks of the queries and of the keys into one.

One chunk's operands and logits, moved by its offsets, are a guess at those of the whole. The guess is right if it
gives each chunk's own again, and hides the keys that a chunk of queries skips.

The results of chunks of queries may be joined by `cat` or `stack`, or assigned to neighbouring slices, and the chunks
may also be of the batch or the heads. Slices of one tensor are read in place, while chunks that are tensors of their
own are joined in a copy. Their masks and biases must be parts of one: slices of one tensor, or positions that count on.
Chunks of queries that cannot be joined are fused one by one.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import sympy
import torch
from torch import fx

from attnfuse.ir.build import apply, both, cast, rebuild, where
from attnfuse.ir.expr import FALSE, TRUE, Expr, const, index, make, transform
from attnfuse.patterns import operands
from attnfuse.patterns.axes import Axis, Index, Run, combine, extent, fresh, is_view, leaves, position, size_expr, used
from attnfuse.patterns.integers import Integers
from attnfuse.patterns.lift import Lifter, Read
from attnfuse.patterns.lookups import GATHERS
from attnfuse.patterns.match import Core, core_of
from attnfuse.patterns.nodes import Hints, Stop, aten_name, example, measure, shape
from attnfuse.patterns.normalisation import Softmax
from attnfuse.patterns.operands import Operand
from attnfuse.patterns.origins import Step, source_of
from attnfuse.patterns.parts import Part, as_part

Place = tuple[fx.Node, tuple[Index, ...]]
Meanings = Mapping[Axis, Expr]
Join = Callable[[list[fx.Node], int, bool], fx.Node]  # adds a `cat` along a dimension; the flag says if of k or v


@dataclass(frozen=True, eq=False)
class Block:
    """The attention of one chunk of the result over one chunk of the keys."""

    lifter: Lifter
    core: Core
    along: Run  # its part of the dimension that the result is cut along
    start: sympy.Expr  # of that part

    @property
    def key(self) -> Run:
        return leaves(self.lifter.key)

    @property
    def operands(self) -> list[Operand]:
        """The k and the q of each term, and v."""
        return [*(side for term in self.core.terms for side in (term.k, term.q)), self.core.v]

    @property
    def channels(self) -> Run:
        return used(term.channel for term in self.core.terms)

    @property
    def programs(self) -> tuple[Expr | None, ...]:
        return self.core.logits, self.core.softmax.sink, self.core.softmax.muted, self.core.softmax.factor

    @property
    def form(self) -> tuple:
        """What all blocks must have in common."""
        softmax, terms = self.core.softmax, self.core.terms
        types = self.core.dtype, example(self.lifter.consumer).dtype, [x is None for x in self.programs]
        channels = [(term.weight, [axis.size for axis in leaves(term.channel)]) for term in terms]
        return types, channels, softmax.zero_if_empty, softmax.floor, softmax.scrubs


class Undecided(Integers):
    """Integer reasoning that decides no test, for lifting a block.

    A test that is constant in a block may vary over the whole.
    """

    def decide(self, test: Expr) -> Expr:
        return test


def block_of(lifter: Lifter, softmax: Softmax, along: Run, start: sympy.Expr) -> Block:
    """Makes a `Block` of a lifted softmax.

    In a chunk of one key, only the rows tell which factor is q and which is k.
    """
    core, rows = core_of(lifter, softmax), set(() if lifter.key else used(lifter.rows))
    terms = (replace(x, q=x.k, k=x.q) if rows & set(x.k.axes) > rows & set(x.q.axes) else x for x in core.terms)
    return Block(lifter, core._replace(terms=tuple(terms)), along, start)


def _places(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Iterator[Place]:
    """Yields where an element lies, and where it lay before each cut, view or cast that does not round."""
    read = Read(node, tuple(at), lifter.end)
    with contextlib.suppress(Stop):
        while lifter.can_capture(read):
            yield read.node, read.at
            node, time = lifter.step(read)
            if (source := source_of(node)) is None or aten_name(node) in GATHERS:
                return
            lifter.check(source)
            old, new = example(source).dtype, example(node).dtype
            widens = old.is_floating_point and torch.promote_types(old, new) == new
            between = [] if is_view(node) else node.all_input_nodes  # a piece is cut by the node before it
            if not (old == new or widens) or any(map(lifter.cuts_gradient, [node, *between])):
                return
            read = Read(source, Step(node, source, time).back(lifter, read.at), time)


def _is_hidden(logit: Expr) -> bool:
    if logit.op in ("mul", "div") and logit.args[1].is_const and 0 < logit.args[1].value < math.inf:
        return _is_hidden(logit.args[0])
    if logit.op in ("add", "cast"):
        return any(map(_is_hidden, logit.args))
    return logit.is_const and logit.value == -math.inf


def _moved(axes: Run, to: Run, by: sympy.Expr) -> dict[Axis, Expr]:
    return dict.fromkeys(axes, combine(position(to), sympy.S.One, size_expr(by)))


class Joint:
    """Joins `blocks` into one attention. They cover the axis `along`, if there is one."""

    def __init__(self, blocks: Sequence[Block], along: Run, hints: Hints, join: Join) -> None:
        self.blocks, self.along, self.hints, self.join = blocks, along, hints, join
        self.integers = Integers(lambda axis: axis.size)
        self.model = max(blocks, key=lambda block: (bool(block.key), bool(block.along), -len(block.key)))
        self.rows: dict[sympy.Expr, list[Block]] = {}
        for block in blocks:
            self.rows.setdefault(block.start, []).append(block)
        self._places = [
            {b: dict(_places(b.lifter, b.operands[side].node, b.operands[side].dims)) for b in blocks}
            for side in range(min(len(block.operands) for block in blocks))
        ]
        self.key_starts = self._key_starts()
        spans = {(start, extent(block.key)) for block, start in self.key_starts.items()}
        self.cuts_keys = len(spans) > 1
        keys = max((start + size for start, size in spans), key=self._measure).expand()
        self.key = fresh(keys) if self.cuts_keys else self.model.key
        self._check()

    def _measure(self, size: sympy.Expr) -> int:
        try:
            return measure(size, self.hints)
        except TypeError:
            raise Stop("the sizes of its chunks depend on data") from None

    def _unrelated(self, reason: str = "its chunks are not cut from the same q, k and v") -> Stop:
        """Returns the `Stop` for blocks that are no chunks.

        Attentions whose results merely lie side by side get no reason.
        """
        return Stop(reason if len(self.rows) < len(self.blocks) else "")

    def _check(self) -> None:
        sizes = [axis.size for axis in self._inner(self.model)]
        for block in self.blocks:
            if block.form != self.model.form:
                raise self._unrelated("its chunks differ in their types, their head sizes or their softmax")
            if not set(block.along).isdisjoint(leaves(block.lifter.value_channel)):
                raise self._unrelated()
            several = any(axis.parts for axis in block.along) or (self.cuts_keys and len(block.key) > 1)
            if several or [axis.size for axis in self._inner(block)] != sizes:
                raise self._unrelated("its chunks are cut across several axes")

    def _inner(self, block: Block) -> Run:
        """The axes that are not cut, and that each block has for itself."""
        return block.channels + (() if self.cuts_keys else block.key)

    def _common(self, side: int) -> Iterator[tuple[fx.Node, dict[Block, tuple[Index, ...]]]]:
        """The tensors that all blocks' operands are taken from."""
        found = self._places[side]
        for node in found[self.model]:
            if all(node in each for each in found.values()):
                yield node, {block: each[node] for block, each in found.items()}

    def _key_starts(self) -> dict[Block, sympy.Expr]:
        """Returns where each block's keys start in the tensor that k or v is cut from, or else with the chunks laid
        end to end.
        """
        for _, at in (found for side in (0, -1) for found in self._common(side)):
            dims = [dim for dim, i in enumerate(at[self.model]) if used([i]) == self.model.key != ()]
            parts = {b: as_part(self.integers, sympy.S.One, position(at[b][dim]), b.key) for b in at for dim in dims}
            starts = {block: part.start for block, part in parts.items() if part}
            if len({(block.start, start) for block, start in starts.items()}) == len(self.blocks):
                first = min(starts.values(), key=self._measure)
                return {block: (start - first).expand() for block, start in starts.items()}
        rows = self.rows.values()
        return {b: sympy.Add(*(extent(x.key) for x in row[:at])).expand() for row in rows for at, b in enumerate(row)}

    def _gaps(self) -> Iterator[tuple[Block, sympy.Expr, sympy.Expr]]:
        """The keys that the rows of a block skip: where they start, and their count."""
        for row in self.rows.values():
            reached = sympy.S.Zero
            spans = sorted(((self.key_starts[b], extent(b.key)) for b in row), key=lambda x: self._measure(x[0]))
            for start, size in (*spans, (extent(self.key), 0)):
                if (gap := (start - reached).expand()) != 0:
                    if not gap.is_positive:
                        raise Stop("its chunks of keys may overlap")
                    yield row[0], reached, gap
                reached = start + size

    def _check_skipped(self, v: Operand) -> None:
        """Refuses to join chunks that skip a value which none of them reads.

        It may be garbage, and one call multiplies it by 0.
        """
        reached, unread = sympy.S.Zero, not set(self.along).isdisjoint(v.axes)
        for block, start in sorted(self.key_starts.items(), key=lambda pair: self._measure(pair[1])):
            unread |= not (start - reached).expand().is_nonpositive
            reached = max(reached, start + extent(block.key), key=self._measure)
        if unread or self.model.core.softmax.scrubs:
            raise Stop("its chunks skip keys, and one call could let a NaN among their values into the result")

    @property
    def edges(self) -> list[sympy.Expr]:
        """The rows and keys at which a stretch of skipped keys may begin or end. It is empty if no key is skipped."""
        ends = [edge.expand() for _, start, size in self._gaps() for edge in (start, start + size)]
        return [*self.rows, *(x for x in ends if x != extent(self.key).expand())] if ends else []

    def _in_block(self, block: Block, key: Run, key_start: sympy.Expr) -> Meanings:
        """The indices of the whole, in terms of a block's."""
        found = _moved(self.along, block.along, block.start) | _moved(self.key, key, key_start)
        return found | dict(zip(self._inner(self.model), map(index, self._inner(block)), strict=True))

    def _in_whole(self, block: Block) -> Meanings:
        found = _moved(block.along, self.along, -block.start) | _moved(block.key, self.key, -self.key_starts[block])
        return found | dict(zip(self._inner(block), map(index, self._inner(self.model)), strict=True))

    def _renamed(self, block: Block, run: Run) -> Run:
        pairs = (block.along, self.along), (block.key, self.key), (self._inner(block), self._inner(self.model))
        names = {own: axis for pair in pairs for own, axis in zip(*pair, strict=False)}
        return tuple(names.get(axis, axis) for axis in leaves(run))

    def _normal(self, expr: Expr, meanings: Meanings | None = None) -> Expr:
        """Returns the expression with its indices replaced by their `meanings`, and with equal integers spelled
        alike.
        """
        integers = self.integers

        def meaning(axis: Axis) -> Expr:
            if axis.parts:
                return combine(meaning(axis.parts[0]), axis.parts[1].size, meaning(axis.parts[1]))
            return (meanings or {}).get(axis, index(axis))

        def visit(node: Expr, args: tuple[Expr, ...]) -> Expr:
            node = meaning(node.value) if node.op == "index" else rebuild(node, args)
            if (slack := integers.slack(node)) is not None:
                test = integers.decide(node)
                return test if test in (TRUE, FALSE) else apply("le", torch.bool, const(0), integers.write(slack))
            if not node.args or not all(map(integers.covers, node.args)) or node.op == "load":
                return node
            if node.op == "floordiv" and node.args[1].is_const and (step := node.args[1].value) > 0:
                value = integers.read(node.args[0]).expand()
                rest = value - step * (whole := value.as_coeff_Add()[0] // step)
                if integers.is_nonnegative(rest) and integers.is_nonnegative(step - 1 - rest):
                    return const(int(whole), node.dtype)
            if node.op in ("eq", "minimum", "maximum"):
                lead = integers.read(node.args[0]) - integers.read(node.args[1])
                if node.op == "eq":
                    return apply("eq", torch.bool, integers.write(lead), const(0))
                for arg, sign in zip(node.args, (1, -1) if node.op == "maximum" else (-1, 1), strict=True):
                    if integers.is_nonnegative(sign * lead):
                        return cast(arg, node.dtype)
            return cast(integers.write(integers.read(node).expand()), node.dtype) if integers.covers(node) else node

        return transform(expr, visit)

    def _fits(self, whole: Expr, block: Block, own: Expr) -> bool:
        return self._normal(whole, self._in_block(block, block.key, self.key_starts[block])) is self._normal(own)

    def _uncut(self, block: Block, expr: Expr) -> Expr:
        """Returns the expression with each load reading the tensor that its own was cut from. This splits no axis."""

        def visit(node: Expr, args: tuple[Expr, ...]) -> Expr:
            if node.op != "load" or not args:
                return rebuild(node, args)
            source, at = node.value, args
            for tensor, place in _places(block.lifter, source, [() if x is const(0) else x for x in args]):
                if sympy.prod(shape(tensor)) != sympy.prod(shape(source)):
                    source, at = tensor, tuple(map(position, place))
            return cast(make("load", at, example(source).dtype, source), node.dtype)

        return transform(expr, visit)

    def _bounded(self, expr: Expr) -> Expr:
        """Clamps the indices of loads, since the source has shown none to be in range at the keys that it skips."""

        def visit(node: Expr, args: tuple[Expr, ...]) -> Expr:
            if node.op == "load" and args:
                args = tuple(self.integers.bounded(*pair, False) for pair in zip(args, shape(node.value), strict=True))
            return rebuild(node, args)

        return transform(expr, visit)

    def _stairs(self) -> Expr | None:
        """Guesses the mask of the keys that are not skipped: those of each chunk of queries move on by the chunk's
        size.
        """
        first, *_, last = self.rows.values() if len(self.rows) > 1 else ([], [])
        if not first or not (size := extent(first[0].along)).is_Integer:
            return None
        low = min((self.key_starts[block] for block in last), key=self._measure) - last[0].start
        high = max((self.key_starts[block] + extent(block.key) for block in first), key=self._measure)
        chunk = apply("floordiv", torch.int64, position(self.along), size_expr(size))
        bounds = [combine(chunk, size, size_expr(edge)) for edge in (low, high)]
        above = TRUE if low + last[0].start == 0 else apply("le", torch.bool, bounds[0], position(self.key))
        return both(above, apply("lt", torch.bool, position(self.key), bounds[1]))

    def _program(self, which: int) -> Expr | None:
        own = {block: self._uncut(block, x) for block in self.blocks if (x := block.programs[which])}
        gaps = list(self._gaps())
        guesses = list(dict.fromkeys(self._normal(x, self._in_whole(block)) for block, x in own.items()))
        if gaps and not which and (stairs := self._stairs()):
            guesses += [where(stairs, guess, const(-math.inf, guess.dtype)) for guess in guesses]
        for guess in guesses:
            skipped = (self._normal(guess, self._in_block(b, fresh(size), start)) for b, start, size in gaps)
            if all(self._fits(guess, *pair) for pair in own.items()) and (which or all(map(_is_hidden, skipped))):
                return self._bounded(guess) if gaps else guess
        if own:
            raise Stop("the masks, biases or scales of its chunks are not parts of one program")
        return None

    def _part(self, size: sympy.Expr, at: Expr, axes: Run) -> Part | None:
        """Does what `as_part` does, for an index in its normal form."""
        run = tuple(axis for axis in axes if axis in used([at]))
        start = (self.integers.read(at) - self.integers.read(self._normal(position(run)))).expand()
        return None if self.integers.parts(start) else Part(size, start, run)

    def _operand(self, side: int) -> Operand:
        model, x = self.model, self.model.operands[side]
        for node, at in self._common(side):
            whole = [self._normal(position(i), self._in_whole(model)) for i in at[model]]
            runs = [self._renamed(model, i if isinstance(i, tuple) else x.axes) for i in at[model]]
            found = [self._part(*each) for each in zip(shape(node), whole, runs, strict=True)]
            parts = tuple(part for part in found if part)
            fit = (self._fits(i, b, position(own)) for b in at for i, own in zip(whole, at[b], strict=True))
            if len(parts) == len(found) and all(fit):
                cut = any(part.start != 0 or (extent(part.run) - part.size).expand() != 0 for part in parts)
                return x._replace(node=node, dims=tuple(part.run for part in parts), parts=parts if cut else ())
        return self._copied(side)

    def _copied(self, side: int) -> Operand:
        """Chunks of q that are tensors of their own, or else of k or v, are joined in a copy."""
        x, is_query = self.model.operands[side], side % 2 == 1
        dims = tuple(self._renamed(self.model, run) for run in x.dims)
        axis, other = (self.along, self.key) if is_query else (self.key, self.along)
        if not (axis and (is_query or self.cuts_keys)) or axis not in dims or set(other) & set(used(dims)):
            raise self._unrelated()
        dim, pieces = dims.index(axis), dict[sympy.Expr, fx.Node]()
        for block in self.blocks:
            own, start = block.operands[side], block.start if is_query else self.key_starts[block]
            runs = [self._renamed(block, run) for run in own.dims]
            alike = runs == [*dims[:dim], axis * len(block.along if is_query else block.key), *dims[dim + 1 :]]
            if pieces.setdefault(start, own.node) is not own.node or not alike:
                raise self._unrelated()
        starts = sorted(pieces, key=self._measure)
        ends = [(start + shape(pieces[start])[dim]).expand() for start in starts]
        if [*starts, extent(axis).expand()] != [0, *ends] or len({example(x).dtype for x in pieces.values()}) > 1:
            raise self._unrelated()
        return x._replace(node=self.join([pieces[start] for start in starts], dim, not is_query), dims=dims)

    def _earliest(self, x: Operand) -> Operand:
        """Follows an operand back to the earliest tensor that holds it. This may split axes."""
        lifter = self.model.lifter
        read = Read(x.node, tuple(map(leaves, x.dims)), lifter.end)
        found = (
            x
            if x.parts or lifter.memory.position[x.node] >= lifter.end
            else operands.follow(lifter, read, x.dtype, False)
        )
        return found._replace(repeated=found.repeated or x.repeated)

    def whole(self, lifter: Lifter) -> Core:
        """Returns the core of the joined attention, and tells `lifter` its axes."""
        model = self.model
        joined = list(map(self._operand, range(len(model.operands))))
        if any(block.core.softmax.dropout for block in self.blocks):
            raise Stop("its chunks are not joined, as the draws of their dropout would then depend on their sizes")
        logits, sink, muted, factor = map(self._program, range(4))
        assert logits is not None
        if any(self._gaps()):
            self._check_skipped(joined[-1])
        lifter.key, lifter.rows = self.key, [self._renamed(model, run) for run in model.lifter.rows]
        lifter.value_channel = self._renamed(model, model.lifter.value_channel)
        *sides, v = map(self._earliest, joined)
        terms = tuple(replace(t, k=k, q=q) for t, k, q in zip(model.core.terms, sides[::2], sides[1::2], strict=True))
        softmax = model.core.softmax._replace(sink=sink, muted=muted, factor=factor)
        return Core(softmax, logits, terms, v, model.core.dtype)

    @property
    def share(self) -> float:
        """The share of all the scores that the blocks compute."""
        own = sum(self._measure(extent(block.along + block.key)) for block in self.blocks)
        return own / self._measure(extent(self.along + self.key))
