"""Watches one call, and writes a function that repeats its allocations and launches for other tensors like its own."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from attnfuse.kernels import direct, launch

aten = torch.ops.aten
_EMPTY = {aten.empty, aten.empty_like, aten.empty_permuted, aten.empty_strided, aten.new_empty}
_ZEROS = {aten.zeros, aten.zeros_like, aten.new_zeros}
_compiled = lru_cache(maxsize=256)(compile)


class _Unrepeatable(Exception):
    """The call did more than view its arguments, allocate and launch."""


class Recording(TorchDispatchMode):
    """Each tensor has a root: the argument or the allocation that it is a view of.

    `arguments` must be distinct objects, so that nothing is assumed of tensors that happen to share memory.
    """

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self.count, self.roots = len(arguments), list(arguments)
        self.views = {x._cdata: (at, x) for at, x in enumerate(arguments)}  # held, so that no other takes its key
        self.zeroed: set[int] = set()
        self.written: set[int] = set()
        self.launches: list[tuple[Any, tuple]] = []
        self.repeatable = True
        self.names: dict[str, Any] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it

    def watch(self, call: Callable[[], Any]) -> Any:
        token = launch.watcher.set(self.launches)
        try:
            return self._inside(call)
        finally:
            launch.watcher.reset(token)

    def _inside(self, call: Callable[[], Any]) -> Any:
        _push_mode(self)  # `with` would also set flags that all threads share
        try:
            return call()
        finally:
            _pop_mode()

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func.namespace == "attnfuse":
            for declared, x in zip(func._schema.arguments, args, strict=False):
                if declared.is_write and x is not None:
                    self.written.add(self.views.get(x._cdata, (self.count,))[0])
            key = torch._C.DispatchKey.CompositeExplicitAutograd
            return self._inside(lambda: func._op_dk(key, *args, **(kwargs or {})))
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in _EMPTY or func.overloadpacket in _ZEROS:
            if func.overloadpacket in _ZEROS:
                self.zeroed.add(len(self.roots))
            self.views[result._cdata] = len(self.roots), result
            self.roots.append(result)
        elif func.is_view and args[0]._cdata in self.views:
            for x in result if isinstance(result, (list, tuple)) else [result]:
                self.repeatable &= x.untyped_storage() is args[0].untyped_storage()  # `reshape` may copy
                self.views[x._cdata] = self.views[args[0]._cdata][0], x
        else:
            self.repeatable = False
        return result

    def _name(self, value: Any) -> str:
        self.names[name := f"c{len(self.names)}"] = value
        return name

    def _root(self, x: Any) -> int:
        if not isinstance(x, Tensor) or x._cdata not in self.views:
            raise _Unrepeatable
        return self.views[x._cdata][0]

    def _argument(self, x: Any, form: direct.Map | None = None) -> str:
        if form is not None:
            return f"*{self._name(direct.encoded)}({self._name(form)}, {self._argument(x.base)})"
        if isinstance(x, tuple):
            return f"({''.join(f'{self._argument(part)}, ' for part in x)})"
        if x is None:
            return "None"
        at = self._root(x)
        offset = x.data_ptr() - self.roots[at].data_ptr()
        return "0" if not x.data_ptr() else f"p{at} + {self._name(offset)}" if offset else f"p{at}"

    def _allocations(self, results: Sequence[Tensor]) -> list[str]:
        """What is returned is allocated in the shape that it is returned in."""
        returned = {self._root(x): x for x in results}
        if len(returned) < len(results) or min(returned) < self.count:
            raise _Unrepeatable
        lines = []
        for at, root in list(enumerate(self.roots))[self.count :]:
            x = returned.get(at, root)
            if at in returned and not (x.is_contiguous() and x.nbytes == root.untyped_storage().nbytes()):
                raise _Unrepeatable
            shape, strides, dtype, device = map(self._name, (tuple(x.shape), x.stride(), x.dtype, x.device))
            made = f"{self._name(torch.empty_strided)}({shape}, {strides}, dtype={dtype}, device={device})"
            lines.append(f"t{at} = {made}{'.zero_()' if at in self.zeroed else ''}")
        return lines

    def _lines(self, result: Any) -> list[str]:
        if not (self.repeatable and self.launches and all(type(run) is direct.Direct for run, _ in self.launches)):
            raise _Unrepeatable
        results = result if isinstance(result, tuple) else (result,)
        lines = [f"if {self._name(direct.hooked)}(): return None", *self._allocations(results)]
        if written := "".join(f"t{at}, " for at in sorted(self.written) if at < self.count):
            lines.append(f"{self._name(torch.autograd.graph.increment_version)}(({written}))")
        lines += [f"p{at} = t{at}.data_ptr()" for at in range(len(self.roots))]
        for run, tensors in self.launches:
            lines.append(f"{self._name(run)}.start({', '.join(map(self._argument, tensors, run.maps))})")
        comma = ", " if isinstance(result, tuple) else ""
        return [*lines, "return " + "".join(f"t{self._root(x)}{comma}" for x in results)]

    def function(self, result: Any) -> Callable[..., Any] | None:
        """Of tensors like the arguments, if the call can be repeated. It gives None while Triton's launch has hooks."""
        try:
            lines = self._lines(result)
        except _Unrepeatable:
            return None
        head = f"def repeat({', '.join(f't{at}' for at in range(self.count))}):"
        exec(_compiled("\n    ".join([head, *lines]), "<attnfuse replay>", "exec"), self.names)
        return self.names.pop("repeat")  # type: ignore[no-any-return]
