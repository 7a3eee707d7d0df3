"""Under `sdpa_kernel`, no kernel of SDPA is called that is switched off."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnfuse
from attnfuse.functional import flash_attn_func
from tests.support import Spy, attention, gradients, qkv

biased = attention(lambda scores, bias: scores + bias)


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(
    ("on", "learns", "calls"),
    [("FLASH_ATTENTION", False, 1), ("FLASH_ATTENTION", True, 0), ("EFFICIENT_ATTENTION", False, 0), ("MATH", True, 1)],
)
def test_attention_by_hand(on, learns, calls, inside):
    def fn(*args):
        with sdpa_kernel(backend):
            return biased(*args)

    backend, spy, args = getattr(SDPBackend, on), Spy("aot_eager"), [*qkv(), torch.randn(5, 7)]
    fused = torch.compile(fn if inside else biased, backend=attnfuse.backend(kernel="sdpa", then=spy, strict=True))
    with sdpa_kernel([backend, SDPBackend.MATH, SDPBackend.FLASH_ATTENTION] if inside else backend):
        torch.testing.assert_close(*(gradients(f, args) if learns else f(*args) for f in (fused, biased)))
    assert len(spy.nodes("scaled_dot_product")) == calls


def test_the_report_names_the_switch():
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        (site,) = attnfuse.explain(biased, strict=True)(*qkv(1, 2, 256, 256), torch.zeros(256, 256)).sites
    assert site.kernel is None and "switched off" in site.reason


def test_a_function_on_a_cpu():
    args = [x.double() for x in qkv(2, 5, 3, 3)]
    want = flash_attn_func(*args)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        torch.testing.assert_close(flash_attn_func(*args), want)


def test_a_switch_that_is_thrown_after_the_first_call():
    spy, args = Spy(), (*qkv(), torch.randn(5, 7))
    fused = torch.compile(biased, backend=attnfuse.backend(kernel="sdpa", then=spy, strict=True))
    fused(*args)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        torch.testing.assert_close(fused(*args), biased(*args))
    assert (len(spy.graphs), len(spy.nodes("scaled_dot_product"))) == (2, 1)
