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


def _remember_types(tl):
    """Each operation checks and names its result's type again, and wraps each number of its shape."""
    from triton.language.semantic import TritonSemantic

    def remembering(kind, key, own):
        real, known = kind.__init__, {}

        def init(self, *args, **options):
            if options or (found := key(*args)) is None:
                return real(self, *args, **options)
            if found not in known:
                real(self, *args)
                known[found] = dict(vars(self))
            vars(self).update(known[found])
            if own:
                self.handle, self.type = args

        kind.__init__ = init

    def is_plain(kind):
        return type(kind) is tl.dtype or (type(kind) is tl.block_type and type(kind.element_ty) is tl.dtype)

    def shaped(element, shape=None):
        if type(element) is not tl.dtype or type(shape) not in (tuple, list, tl.tuple):
            return None
        return element.name, *[getattr(size, "value", size) for size in getattr(shape, "values", shape)]

    remembering(tl.block_type, shaped, False)
    remembering(tl.tensor, lambda handle, kind=None: kind.name if is_plain(kind) else None, True)

    # Two tensors of one type need no cast and no broadcast.
    check = TritonSemantic.binary_op_type_checking_impl

    def checked(self, lhs, rhs, *args, **options):
        alike = type(lhs) is type(rhs) is tl.tensor and lhs.type.name == rhs.type.name and is_plain(lhs.type)
        return (
            (lhs, rhs)
            if alike and lhs.dtype.name in ("int32", "int64", "fp32")
            else check(self, lhs, rhs, *args, **options)
        )

    TritonSemantic.binary_op_type_checking_impl = checked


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

    _remember_types(tl)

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
