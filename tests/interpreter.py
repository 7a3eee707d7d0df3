"""Changes to Triton's interpreter, for the tests."""

import copy
import ctypes
import dataclasses
from functools import cache


def fuse_multiply_add():
    """A GPU rounds it once. With two roundings, the faults of large logits would not show."""
    from triton.runtime import interpreter

    def fma(_, x, y, z):
        return interpreter.TensorHandle((x.data.astype("f8") * y.data + z.data).astype(z.data.dtype), z.dtype.scalar)

    interpreter.InterpreterBuilder.create_fma = fma


def launch_by_address():
    """As on a GPU, a call that is like an earlier one runs as a straight line, whose launches get only addresses."""
    import torch

    from attnfuse.ir.view import View
    from attnfuse.kernels import direct
    from attnfuse.kernels.launch import Launch, Tiled

    def real(form, given):
        if isinstance(form, Tiled):
            descriptor = copy.copy(given)
            descriptor.base = real(form.view, given.base)
            return descriptor
        if isinstance(form, View):
            if not form.numel():
                return torch.empty(0, dtype=form.dtype)
            last = sum((size - 1) * step for size, step in zip(form.shape, form.strides, strict=True))
            memory = ctypes.c_char * ((last + 1) * form.dtype.itemsize)
            return torch.frombuffer(memory.from_address(given), dtype=form.dtype)
        return form and getattr(type(form), "_make", tuple)(map(real, form, given))

    def bind(launch):
        tiled = {at: x for at, x in enumerate(launch.tensors) if isinstance(x, Tiled)}
        maps = {at: direct.Map(x.tiling.over(None), None) for at, x in tiled.items()}
        return lambda *args: launch(*real(launch.tensors, args)), maps

    Launch.direct, direct.nvidia.make_tensordesc_arg = bind, lambda descriptor, *_: [descriptor]


def speed_up():
    """Spares it work that changes no result, and that takes over half of its time."""
    import triton.language as tl
    from triton.runtime import interpreter

    # It works out whether each integer operation overflows, and drops the answer unless `debug` is set.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It builds a table of all types each time that it looks one up.
    look_up, known = interpreter._get_np_dtype, {}

    def np_dtype(kind):
        name = kind.scalar.name
        if name not in known:
            known[name] = look_up(kind)
        return known[name]

    interpreter._get_np_dtype = np_dtype

    # It patches the language again at each call of a device function. Once in a launch is enough.
    original, patched = interpreter._patch_lang, set()

    @cache
    def seen_by(function):
        return frozenset(value for value in function.__globals__.values() if value is tl or value is tl.core)

    def patch_once(function):
        languages = seen_by(function)
        if languages in patched:
            return None
        scope = original(function)
        if not patched:  # the launch's own
            restore = scope.restore
            scope.restore = lambda: (patched.clear(), restore())
        patched.add(languages)
        return scope

    interpreter._patch_lang = patch_once
