"""Spares Triton's interpreter two kinds of work that change no result, and together take over half of its time."""

import dataclasses


def speed_up():
    import triton.language as tl
    from triton.runtime import interpreter

    # It works out whether each integer operation overflows, and drops the answer unless `debug` is set.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches the language again at each call of a device function. Once in a launch is enough.
    original, patched = interpreter._patch_lang, set()

    def patch_once(function):
        languages = frozenset(value for value in function.__globals__.values() if value is tl or value is tl.core)
        if languages in patched:
            return None
        scope = original(function)
        if not patched:  # the launch's own
            restore = scope.restore
            scope.restore = lambda: (patched.clear(), restore())
        patched.add(languages)
        return scope

    interpreter._patch_lang = patch_once
