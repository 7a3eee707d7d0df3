"""Writes the expressions of a description as one Triton function, which the kernels take as an argument.

    program(PART, score, at, key, env, EDGE)

`PART` names the expression. `at` holds the batch indices, then the query index; each is a scalar or a column.
`key` is a row. `env` is an `Env`. Keys run past their count only if `EDGE`. A descale gets the
channel in the place of the score.
"""

import hashlib
import linecache
import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl

from attnfuse.ir import distances
from attnfuse.ir.blocks import is_blocked
from attnfuse.ir.expr import KEY, QUERY, Expr, index, make, number, transform
from attnfuse.ir.plan import LINE
from attnfuse.ir.view import View
from attnfuse.kernels import scalar

# For each dimension of each captured tensor: whether it runs on past the keys, to the end of their last line.
Lined = tuple[tuple[bool, ...], ...]
INTERPRETED: bool = triton.knobs.runtime.interpret
_HALVES = (torch.float16, torch.bfloat16)
_NARROW = 1 << 29  # indices and constants under this are added in int32, which is twice as fast

_SOURCE = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "floordiv": "floordiv({}, {})",
    "mod": "mod({}, {})",
    "neg": "-{}",
    "abs": "tl.abs({})",
    "minimum": "tl.minimum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "maximum": "tl.maximum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "clamp_max": "tl.minimum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "clamp_min": "tl.maximum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "exp": "tl.exp({})",
    "log": "tl.log({})",
    "sqrt": "tl.sqrt({})",
    "tanh": "tanh({})",
    "sigmoid": "1 / (1 + tl.exp(-{}))",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "not": "{} == 0",
    "where": "tl.where({}, {}, {})",
    "cast": "{}",
    "scale": "{}",
}


def _type(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch", "tl")


def _literal(node: Expr) -> str:
    dtype = torch.float32 if node.dtype in _HALVES else node.dtype
    if dtype == torch.int64 and abs(node.value) < _NARROW:
        dtype = torch.int32
    text = repr(node.value) if math.isfinite(node.value) else f'float("{node.value}")'
    # Gluon has no `tl.full` without a layout, and `tl.cast` would round a double to fp32 first.
    return f"(tl.cast(1, tl.float64) * {text})" if dtype == torch.float64 else f"tl.cast({text}, {_type(dtype)})"


def _is_power_of_two(node: Expr) -> bool:
    return isinstance(node.value, int) and node.is_const and 0 < node.value < _NARROW and node.value.bit_count() == 1


def _is_of_blocks(load: Expr) -> bool:
    """Whether it changes only from block to block, and stays in its table beyond the last key."""
    return is_blocked(load) and all(arg.op == "minimum" for arg in load.args if KEY in arg.axes)


def _is_decomposed(load: Expr) -> bool:
    """Whether no index mixes query and key, as in a bias for each axis of an image. Many scores then read the same."""
    return not any({QUERY, KEY} <= arg.axes for arg in load.args)


def _load(node: Expr, indices: list[str], shapes: Lined, part: str) -> str:
    first_stride = sum(map(len, shapes[: node.value]))
    steps = [
        (KEY in arg.axes, f" + {name}.to(tl.int64) * numbers[{first_stride + dim}]")
        for dim, (arg, name) in enumerate(zip(node.args, indices, strict=True))
        if not (arg.is_const and arg.value == 0)
    ]
    # Steps along the keys come last, so that the rest is hoisted out of the loop.
    address = f"tensors[{node.value}]" + "".join(step for _, step in sorted(steps, key=lambda step: step[0]))
    peeks = part in ("page", "slot") or _is_of_blocks(node)  # a thread's equal addresses then take one load
    if KEY in node.axes and peeks and node.dtype in (torch.int32, torch.int64) and not INTERPRETED:
        return f"peek({address})"
    gathers = KEY in node.axes and index(KEY) not in node.args and _is_decomposed(node)
    if gathers and node.dtype.is_floating_point and not INTERPRETED:
        return f"(tl.load({address}, key < keys, 0) if EDGE else peek({address}))"
    keyed = [(arg, lined) for arg, lined in zip(node.args, shapes[node.value], strict=True) if KEY in arg.axes]
    if keyed and all(arg is index(KEY) and lined for arg, lined in keyed):
        lines = f"tl.load({address}, key < (keys + {LINE - 1}) // {LINE} * {LINE}, 0)"  # they are there to be read
        return f"(tl.where(key < keys, {lines}, 0) if EDGE else tl.load({address}))"
    if keyed:
        return f"(tl.load({address}, key < keys, 0) if EDGE else tl.load({address}))"
    return f"tl.load({address})"


def _statements(expr: Expr, shapes: Lined, part: str) -> list[str]:
    """Half-precision values are held in fp32, and rounded as `ir.evaluate.Evaluator` rounds them."""
    names: dict[Expr, str] = {}
    lines, round_score = [], part.startswith("logits")
    for node in expr.walk():
        args = [names[arg] for arg in node.args]
        if node.op in ("score", "channel"):
            text = "score"
        elif node.is_const:
            text = _literal(node)
        elif node.op == "index":
            text = {KEY: "key", QUERY: "at[len(at) - 1]"}.get(node.value, f"at[{node.value}]")
        elif node.op == "size":
            text = f"tl.cast(0, tl.int32) + numbers[{sum(map(len, shapes)) + node.value}]"
        elif node.op == "value" and node.dtype.is_floating_point:
            text = f"tl.cast(numbers[{sum(map(len, shapes)) + node.value}], tl.float32)"
        elif node.op == "value":
            text = f"numbers[{sum(map(len, shapes)) + node.value}] >> 2"
        elif node.op == "count":
            text = f"tl.cast(0, tl.int32) + env.{'keys' if node.value == KEY else 'queries'}"
        elif node.op in ("floordiv", "mod") and _is_power_of_two(node.args[1]) and not node.dtype.is_floating_point:
            by = node.args[1].value
            text = f"{args[0]} >> {by.bit_length() - 1}" if node.op == "floordiv" else f"{args[0]} & {by - 1}"
        elif node.op == "fetched":
            text = "env.fetched"
        elif node.op == "load":
            text = _load(node, args, shapes, part)
        elif node.op == "tanh" and node.dtype in _HALVES and node.has("score") and not INTERPRETED:
            text = f"fast_tanh({args[0]})"
        elif node.op == "mul" and node.dtype == torch.int64:
            text = f"{args[0]}.to(tl.int64) * {args[1]}"
        elif node.op == "div" and node.has("score") and node.args[1].is_const and 1e-6 < abs(node.args[1].value) < 1e6:
            text = f"{args[0]} * {1 / node.args[1].value!r}"
        else:
            text = _SOURCE[node.op].format(*args)
        if node.dtype in _HALVES:
            exact = node.op in ("const", "load", "fetched", "where") or (node.has("score") and not round_score)
            text = f"({text}).to(tl.float32)" if exact else f"({text}).to({_type(node.dtype)}).to(tl.float32)"
        elif node.op == "cast" or node.dtype != torch.int64:
            text = f"({text}).to({_type(node.dtype)})"
        names[node] = f"x{len(names)}"
        lines.append(f"{names[node]} = {text}")
    return [*lines, f"result = {names[expr]}"]


def numbers(tensors: Sequence[View], sizes: Sequence[int], leaves: Sequence[Expr] = ()) -> tuple[Any, ...]:
    """Those of `env`. A whole `value` among the `leaves` is passed as a number that is neither 1 nor even."""
    given = list(sizes)
    for leaf in leaves:
        if leaf.op == "value":
            given[leaf.value] = number(leaf, sizes) if leaf.dtype.is_floating_point else 4 * sizes[leaf.value] + 3
    return *[stride for tensor in tensors for stride in tensor.broadcast_strides], *given


def write(
    parts: Mapping[str, Expr | None], tensors: Sequence[View], shape: Sequence[int], fetched: Expr | None = None
) -> Any:
    """The program for these named expressions of the captured `tensors`, over scores of at most this shape.

    The kernel puts the tiles of one load into `env`, if that is `fetched`.
    """
    keys, whole = shape[-1], shape[-1] + -shape[-1] % LINE
    lined = tuple([tuple([n >= whole > keys for n in x.shape]) for x in tensors])
    return _write(tuple(parts.items()), lined, keys < distances.LIMIT and shape[-2] < distances.LIMIT, fetched)


@lru_cache(maxsize=1024)
def _write(parts: tuple[tuple[str, Expr | None], ...], shapes: Lined, is_short: bool, fetched: Expr | None) -> Any:
    def given(node: Expr, args: tuple[Expr, ...]) -> Expr:
        return make("fetched", (), node.dtype) if node is fetched else make(node.op, args, node.dtype, node.value)

    lines = ["tensors = env.tensors", "numbers = env.numbers", "keys = env.keys"]
    for name, expr in parts:
        if expr is not None:
            expr = transform(expr, given) if fetched else expr
            expr = distances.in_floats(expr) if is_short else expr
            lines += [
                f'if PART == "{name}":',
                *(f"    {line}" for line in _statements(expr, shapes, name)),
            ]
    return _compile("".join(f"    {line}\n" for line in (*lines, "return result")))


@lru_cache(maxsize=1024)
def _compile(body: str) -> Any:
    name = f"program_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
    source = f"def {name}(PART: tl.constexpr, score, at, key, env, EDGE: tl.constexpr):\n{body}"
    file = f"attnfuse-{name}.py"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # Triton reads source back
    scope = {"__name__": __name__, "tl": tl} | {
        n: getattr(scalar, n) for n in ("floordiv", "mod", "tanh", "fast_tanh", "peek")
    }
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope[name])
