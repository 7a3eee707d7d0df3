"""The constants that a kernel is compiled for."""

from dataclasses import fields

import pytest
import triton

from attnfuse.kernels.static import Static, TileStatic


@pytest.mark.parametrize("interpret", [True, False])
def test_each_constant_makes_another_key(interpret):
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = interpret
        plain = Static(TileStatic(16, 32))
        names = [field.name for part in vars(plain).values() for field in fields(part)]
        variants = [plain, *(plain.having(**{name: 7}) for name in names)]
        assert len(set(variants)) == len(set(map(repr, variants))) == len(set(names)) + 1 == len(names) + 1
        assert plain.having(lower=True, split=True) in {plain.having(split=True).having(lower=True)}
