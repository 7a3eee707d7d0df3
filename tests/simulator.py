"""Runs the Gluon kernels in Triton's interpreter, which lacks their primitives. Layouts and registers are left out.

Partitions are threads, of which a seeded choice runs at a time. A copy or a product takes effect as late as it may,
and a buffer holds NaN while it is being fetched, so a missing wait or an early release gives wrong values.
"""

import importlib
import itertools
import random
import threading
from types import SimpleNamespace

import numpy as np
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.runtime import interpreter

from attnfuse.kernels.interpreter import numbers

_MODULES = (
    "pipes",
    "tickets",
    "rows",
    "cache",
    "codes",
    "fp8",
    "fp8_loop",
    "notes",
    "keys",
    "forward",
    "sums",
    "queries",
    "dq",
    "backward",
    "latent",
)


def _int(x):
    return int(x.handle.data.item()) if isinstance(x, tl.tensor) else int(x)


def _tensor(data, dtype):
    data = np.array(data, interpreter._get_np_dtype(dtype))
    return tl.tensor(interpreter.TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


class Shared:
    def __init__(self, data, dtype):
        self.data, self.dtype, self.shape = data, dtype, data.shape

    def index(self, at):
        assert 0 <= _int(at) < len(self.data)
        return Shared(self.data[_int(at)], self.dtype)

    def slice(self, start, length, dim=0):
        assert _int(start) + _int(length) <= self.shape[dim]
        return Shared(self.data[(slice(None),) * dim + (slice(_int(start), _int(start) + _int(length)),)], self.dtype)

    def permute(self, order):
        return Shared(self.data.transpose(order), self.dtype)

    def _reinterpret(self, dtype, shape, layout):
        """Tiles as smaller ones. Each lies in strips of their width. As another type, they are lost."""
        if dtype != self.dtype:
            _spoiled(self)
            return _allocate(dtype, shape, layout)
        count, rows, width = map(_int, shape)
        tiles, starts = (
            self.data,
            (range(0, size, step) for size, step in zip(self.shape[:0:-1], (width, rows), strict=True)),
        )
        parts = [tile[r : r + rows, c : c + width] for tile, c, r in itertools.product(tiles, *starts)]
        assert len(parts) == count
        return SimpleNamespace(index=lambda at: Shared(parts[_int(at)], dtype))

    def load(self, layout):
        return _tensor(self.data, self.dtype)

    def store(self, value):
        assert (value.handle.data.shape, value.dtype) == (self.shape, self.dtype)
        self.data[...] = value.handle.data


def _allocate(dtype, shape, layout):
    shape = list(map(_int, shape))
    if dtype == tl.int64:  # barriers
        return Shared(np.empty(shape, object), dtype)
    return _spoiled(Shared(np.empty(shape, interpreter._get_np_dtype(dtype)), dtype))


def _spoiled(tile):
    """Bits that are all set are NaN in every format."""
    tile.data[...] = np.array(-1 if tile.dtype.is_floating() else -101, f"i{tile.data.itemsize}").view(tile.data.dtype)
    return tile


class Barrier:
    def __init__(self, count):
        self.count, self.arrived, self.bytes, self.phase, self.copies = count, 0, 0, 0, []

    def note(self, arrivals=0, size=0):
        self.arrived, self.bytes = self.arrived + arrivals, self.bytes + size
        assert self.arrived <= self.count, "too many arrivals"
        if self.arrived == self.count and not self.bytes:
            self.arrived, self.phase = 0, self.phase ^ 1

    def has_passed(self, phase):
        while self.copies and self.phase == phase:
            self.copies.pop(0)()
        return self.phase != phase


class Partition(threading.Thread):
    def __init__(self, team, function, args):
        super().__init__(daemon=True)
        self.team, self.function, self.args = team, function, args
        self.go, self.ready = threading.Semaphore(0), lambda: True
        self.products, self.sends, self.copies = [], [], []

    def run(self):
        self.go.acquire()
        try:
            with np.errstate(all="ignore"):
                self.function(*self.args)
            assert not (self.products or self.sends), "a partition ended with work in flight"
        except BaseException as error:
            self.team.errors.append(error)
        self.team.running.remove(self)
        self.team.turn.release()

    def pause(self, ready=lambda: True):
        self.ready = ready
        self.team.turn.release()
        self.go.acquire()


_me = threading.current_thread
_order = random.Random(0)


def _specialize(partitions, warps, registers):
    team = SimpleNamespace(errors=[], turn=threading.Semaphore(0))
    team.running = [Partition(team, *partition) for partition in partitions]
    haste = {partition: _order.choice((1, 30, 1000)) for partition in team.running}
    for partition in team.running:
        partition.start()
    while team.running and not team.errors:
        ready = (p for p in sorted(team.running, key=lambda p: -haste[p] * _order.random()) if p.ready())
        chosen = next(ready, None)
        assert chosen, "deadlock"
        chosen.go.release()
        team.turn.acquire()
    if team.errors:
        raise team.errors[0]


def _init(barrier, count):
    barrier.data[0] = Barrier(_int(count))


def _arrive(barrier):
    barrier.data[0].note(1)
    _me().pause()


def _box(descriptor, corner):
    """The addresses of a tile, modulo 2 ** 64 as the copy engine has them, and which lie inside."""
    handle = descriptor.handle
    axes = np.ix_(*(np.arange(size) + _int(at) for size, at in zip(handle.block_shape, corner, strict=True)))
    addresses, inside = handle.base.data.astype(np.uint64), True
    for axis, size, stride in zip(axes, handle.shape, handle.strides, strict=True):
        addresses = addresses + axis.astype(np.uint64) * np.uint64(descriptor.dtype.itemsize * int(stride.data.item()))
        inside = inside & (axis >= 0) & (axis < size.data.item())
    return addresses.reshape(addresses.shape[-2:]), inside.reshape(addresses.shape[-2:])


def _load(addresses, inside, tile):
    inside = np.ascontiguousarray(np.broadcast_to(inside, tile.shape))
    tile.data[...] = interpreter._interpreter.load(addresses, inside, np.zeros_like(tile.data), tile.data.dtype)


def _fetch(descriptor, corner, barrier, tile):
    box, tile = _box(descriptor, corner), _spoiled(tile)
    barrier.data[0].copies.append(lambda: (_load(*box, tile), barrier.data[0].note(size=-tile.data.nbytes)))


def _send(descriptor, corner, tile):
    addresses, inside = _box(descriptor, corner)
    _me().sends.append(lambda: interpreter._interpreter.store(addresses, tile.data.copy(), inside))


def _send_to_add(descriptor, corner, tile):
    def add():
        before = Shared(tile.data.copy(), tile.dtype)
        _load(addresses, inside, before)
        interpreter._interpreter.store(addresses, before.data + tile.data, inside)

    addresses, inside = _box(descriptor, corner)
    _me().sends.append(add)


def _finish(pending, left=0):
    _me().pause()
    while len(pending) > _int(left):
        pending.pop(0)()


def _copy(tile, pointers, inside):
    _spoiled(tile)
    _me().copies.append(lambda: _load(pointers.handle.data, inside.handle.data, tile))


def _arrive_after_copies(barrier):
    barrier.data[0].note(size=1)
    barrier.data[0].copies += [*_me().copies, lambda: barrier.data[0].note(size=-1)]
    _me().copies.clear()


class Product:
    """Its `value` is there once it has been waited for."""


def _multiply(a, b, total, use_acc=True, is_async=False):
    def finish():
        left = numbers(a.data if isinstance(a, Shared) else a.handle.data, a.dtype)
        assert len(left) == 64
        before = _value(total).handle.data if use_acc else 0
        found = left.astype("f8") @ numbers(b.data, b.dtype) + before
        product.value = _tensor(found, tl.int32 if b.dtype == tl.int8 else tl.float32)

    product = Product()
    _me().products.append(finish)
    return product if is_async else _await_products(0, [product])


def _value(x):
    return x.value if isinstance(x, Product) else x


def _await_products(left, deps):
    _finish(_me().products, left)
    return _value(deps[0]) if len(deps) == 1 else tuple(map(_value, deps))


class Language:
    allocate_shared_memory, warp_specialize = staticmethod(_allocate), staticmethod(_specialize)

    def __getattr__(self, name):
        if name.endswith("Layout"):
            return lambda *_: name
        return getattr(tl, name)

    def arange(self, start, end, layout):
        return _tensor(np.arange(_int(start), _int(end)), tl.int32)

    def full(self, shape, value, dtype, layout):
        return _tensor(
            np.full(list(map(_int, shape)), value.handle.data if isinstance(value, tl.tensor) else value), dtype
        )

    def zeros(self, shape, dtype, layout):
        return self.full(shape, 0, dtype, layout)

    def convert_layout(self, value, layout, assert_trivial=False):
        return value

    def num_warps(self):
        return 4


_HOPPER = SimpleNamespace(
    fence_async_shared=lambda: None,
    warpgroup_mma=_multiply,
    warpgroup_mma_wait=_await_products,
    mbarrier=SimpleNamespace(
        MBarrierLayout=lambda: None,
        init=_init,
        arrive=_arrive,
        expect=lambda barrier, size: barrier.data[0].note(1, _int(size)),
        wait=lambda barrier, phase: _me().pause(lambda: barrier.data[0].has_passed(_int(phase))),
    ),
    tma=SimpleNamespace(store_wait=lambda left: _finish(_me().sends, left)),
    async_copy=SimpleNamespace(
        mbarrier_arrive=_arrive_after_copies,
        commit_group=lambda: None,
        wait_group=lambda left: _finish(_me().copies, left),
    ),
)


def install():
    """Before the kernels are imported."""
    gluon.jit, tl.tensor_descriptor.layout = triton.jit, None
    for name in _MODULES:
        module = importlib.import_module(f"attnfuse.kernels.sm90.{name}")
        vars(module).update(gl=Language(), hopper=_HOPPER, gather_warps=lambda: None, send_to_add=_send_to_add)
        vars(module).update(
            load_tile=_fetch, store_tile=_send, load_rows=_copy, await_sent=lambda: _finish(_me().sends)
        )
