"""Changes to Triton's interpreter, for the tests."""

import dataclasses
from functools import cache


def fuse_multiply_add():
    """A GPU rounds it once. With two roundings, the faults of large logits would not show."""
    from triton.runtime import interpreter

    def fma(_, x, y, z):
        return interpreter.TensorHandle((x.data.astype("f8") * y.data + z.data).astype(z.data.dtype), z.dtype.scalar)

    interpreter.InterpreterBuilder.create_fma = fma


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
