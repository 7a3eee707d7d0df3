"""Compile caches key on an operator's text, so it must hold all that decides what the operator does."""

from attnfuse.testing import assert_fused
from tests.support import DEVICE, Spy, causal, qkv


def text(**options):
    spy = Spy()
    assert_fused(causal, *qkv(device=DEVICE), kernel="flash", then=spy, **options)
    return spy.nodes("attnfuse.flash")[0].args[2]


def test_the_text_follows_the_options_and_our_source(monkeypatch):
    plain = text()
    assert text() == plain
    assert len({plain, text(deterministic=True), text(block_sizes={"block_q": 32})}) == 3
    monkeypatch.setattr("attnfuse.ir.text.source_hash", lambda: "another release")
    assert text() != plain
