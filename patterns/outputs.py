"""Finds the tensors that are put together from pieces along one dimension: joined, or assigned to slices."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import sympy
import torch
from torch import fx

from attnfuse.patterns import sites
from attnfuse.patterns.memory import Memory, storages
from attnfuse.patterns.nodes import arguments, aten_name, example, is_assignment, shape, symbolic, written
from attnfuse.patterns.origins import CATS


class Slot(NamedTuple):
    """One write to a slice: `write` puts `piece` into `target`, from `start` on along `dim`."""

    write: fx.Node
    piece: fx.Node
    target: fx.Node
    dim: int
    start: sympy.Expr


def pieces(cat: fx.Node, live: set[fx.Node]) -> tuple[list[fx.Node], set[fx.Node]]:
    """Returns the pieces of a `cat`, looking through inner `cat`s on the same dimension that only it reads, and all
    those `cat`s.
    """
    found, cats, dim = [], {cat}, _dim(cat)
    work = list(reversed(arguments(cat)["tensors"]))
    while work:
        piece = work.pop()
        alone = sum(user in live for user in sites.readers(piece)) == 1 and example(piece).dtype == example(cat).dtype
        if 0 not in shape(piece) and aten_name(piece) in CATS and alone and _dim(piece) == dim:
            cats.add(piece)
            work += reversed(arguments(piece)["tensors"])
        elif 0 not in shape(piece):
            found.append(piece)
    return found, cats


def _dim(cat: fx.Node) -> int:
    return arguments(cat)["dim"] % len(shape(cat))


def _bounds(write: fx.Node) -> tuple[fx.Node, fx.Node, dict[int, tuple]] | None:
    """Returns a write's target, its piece, and the start and stop in each sliced dimension, or None if it is no such
    write.
    """
    if is_assignment(write):
        target, subscript, piece = write.args
        items = list(subscript) if isinstance(subscript, tuple) else [subscript]
        skipped = example(target).ndim - len(items)
        dims = [at + skipped * (... in items[:at]) for at in range(len(items))]
        if not all(item is ... or (isinstance(item, slice) and item.step in (None, 1)) for item in items):
            return None
        cuts = {dim: (x.start, x.stop) for dim, x in zip(dims, items, strict=True) if isinstance(x, slice)}
    elif aten_name(write) == "copy" and written(write) and not write.users:
        (target, piece, *_), cuts = write.args, {}
        while isinstance(target, fx.Node) and aten_name(target) in ("slice", "narrow", "alias"):
            given = arguments(target)
            if shape(target) != shape(target.all_input_nodes[0]):
                if given.get("step", 1) != 1 or (dim := given["dim"] % len(shape(target))) in cuts:
                    return None
                cuts[dim] = given["start"], symbolic(given["start"] or 0) + shape(target)[dim]
            target = given["self"]
    else:
        return None
    tensors = isinstance(target, fx.Node) and isinstance(piece, fx.Node) and isinstance(example(piece), torch.Tensor)
    return (target, piece, cuts) if tensors else None  # type: ignore[return-value]


def _slot(write: fx.Node) -> Slot | None:
    if (found := _bounds(write)) is None:
        return None
    target, piece, cuts = found
    cuts = {dim: cut for dim, cut in cuts.items() if cut != (None, None)}
    if len(cuts) != 1 or len(shape(piece)) != len(shape(target)) or example(piece).device != example(target).device:
        return None
    ((dim, (start, stop)),) = cuts.items()
    if any(isinstance(example(x), torch.Tensor) for x in (start, stop)):
        return None
    start, sizes = symbolic(start or 0), list(zip(shape(piece), shape(target), strict=True))
    size, whole = sizes.pop(dim)
    broadcasts = size == 1 and start + 1 not in (whole, None if stop is None else symbolic(stop))
    fits = start.is_nonnegative and not broadcasts and all(a == b for a, b in sizes)
    return Slot(write, piece, target, dim, start) if fits else None


def _is_undisturbed(slots: list[Slot], memory: Memory) -> bool:
    """Whether all the writes may as well be made where the last is."""
    writes, held = {slot.write for slot in slots}, storages(slots[0].target)
    first, last = (pick(memory.position[write] for write in writes) for pick in (min, max))
    for node in (node for node in memory.nodes[first:last] if node not in writes):
        reads = any(storages(x) & held and not sites.reads_only_the_shape(node, x) for x in node.all_input_nodes)
        if reads and (written(node) or storages(node) != held):
            return False
    intact = all(memory.last_write(slot.piece, last) < memory.position[slot.write] for slot in slots)
    return intact and len({write in memory.without_grad for write in writes}) == 1


def assignments(memory: Memory, live: set[fx.Node]) -> Iterator[list[Slot]]:
    """Yields each run of writes to neighbouring slices of one tensor, in the order of the slices."""
    found: dict[Hashable, list[Slot]] = defaultdict(list)
    for slot in filter(None, (_slot(node) for node in memory.nodes if node in live)):
        found[slot.target, slot.dim].append(slot)
    for slots in found.values():
        rounds: list[list[Slot]] = [[]]  # a buffer may be filled again and again
        for slot in slots:
            rounds += [[]] * any(slot.start == other.start for other in rounds[-1])
            rounds[-1].append(slot)
        for each in rounds:
            each = sorted(each, key=lambda slot: slot.start) if all(x.start.is_Integer for x in each) else each
            gaps = ((b.start - a.start - shape(a.piece)[a.dim]).expand() for a, b in itertools.pairwise(each))
            if len(each) > 1 and not any(gap != 0 for gap in gaps) and _is_undisturbed(each, memory):
                yield each
