"""Graphs that dequantise their cache, and the option `precision`."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

import attnfuse
from attnfuse.ir.fp8 import E4M3, E5M2
from attnfuse.rewriter.options import OptionError
from attnfuse.testing import assert_fused
from tests.support import DEVICE, DTYPES, Spy, attention, call_of, causal, masked, qkv

H, HK, D, PAGES, PAGE = 4, 2, 16, 7, 8
upto = masked(lambda i, j, lengths: j < lengths[:, None, None, None], "min")


def arguments(dtype=torch.float32, held=E4M3, lengths=(15, 0)):
    """q, the caches, a scale for each of their elements, the table and the lengths."""
    caches, scales = (3 * torch.randn(2, PAGES, PAGE, HK, D)).to(held), torch.rand(PAGES, PAGE, HK, D) / 3 + 0.1
    table = torch.randperm(PAGES)[:6].view(2, 3)
    given = torch.randn(2, H, 1, D).to(dtype), *caches, scales.to(dtype), table, torch.tensor(lengths)
    return [x.to(DEVICE).clone() for x in given]


def both(read):
    def attend(q, k, v, scales, table, lengths):
        k, v = (read(x, scales, table, q.dtype).flatten(1, 2).transpose(1, 2) for x in (k, v))
        return upto(q, k, v, lengths)

    return attend


def by_groups(x, s, table, dtype):
    return (x[table].to(dtype).unflatten(-1, (4, 4)) * s[table][..., :4, None]).flatten(-2)


def in_place(x, s, table, dtype):
    wide = x[table].to(dtype)
    wide *= s[0, 0, 0, 0]
    return wide


SPELLINGS = {
    "no scale": lambda x, s, table, dtype: x[table].to(dtype),
    "a number": lambda x, s, table, dtype: x[table].to(dtype) * 0.25,
    "a tensor first": lambda x, s, table, dtype: s[0, 0, 0, 0] * x[table].type(dtype),
    "in place": in_place,
    "divided, by heads": lambda x, s, table, dtype: x[table].to(dtype) / (10 * s[0, 0, :, :1]),
    "by tokens": lambda x, s, table, dtype: x[table].to(dtype) * s[table][..., :1],
    "by channels, in fp32": lambda x, s, table, dtype: (x[table].float() * s[0, 0].float()).to(dtype),
    "by groups": by_groups,
    "gathered afterwards": lambda x, s, table, dtype: (x.to(dtype) * s[..., :1])[table],
    "gathered as bytes": lambda x, s, table, dtype: x.view(torch.uint8)[table].view(x.dtype).to(dtype) * s[0, 0, 0, 0],
    "not gathered": lambda x, s, table, dtype: (x[:6].to(dtype) * s[:6, :, :, :1]).unflatten(0, (2, 3)),
}


def site(fn, *args, kernel="split_kv"):
    """The operator's node, after checking the values, and the report's reason."""
    spy = Spy()
    (found,) = assert_fused(fn, *args, kernel=kernel, strict=True, then=spy).sites
    (node,) = spy.nodes(f"attnfuse.{kernel}")
    return spy, node, found.reason


@pytest.mark.parametrize("held", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.crossed
def test_the_cache_is_read_in_place(spelling, dtype, held):
    spy, node, reason = site(both(SPELLINGS[spelling]), *arguments(dtype, held))
    assert "8 bits is read in place" in reason and call_of(node).attention.descales
    assert [x.meta["example_value"].dtype for x in node.args[0][1:3]] == [held, held]
    values = (n.meta.get("example_value") for n in spy.nodes(""))
    assert not [
        x for x in values if isinstance(x, torch.Tensor) and x.dtype == dtype and x.shape == (2, 3, PAGE, HK, D)
    ][1:]


def test_a_static_cache_that_is_written_first():
    def step(q, k, v, cache, scale, at):
        for held, new in zip(cache, (k, v), strict=True):
            held[:, :, 5:6] = (new / scale).to(E4M3)
        keys, values = (held.to(q.dtype) * scale for held in cache)
        return F.scaled_dot_product_attention(
            q, keys, values, torch.arange(40, device=q.device)[None] <= at, enable_gqa=True
        )

    q, k, v = qkv(2, 4, 1, 1, 16, kv_heads=2, device=DEVICE)
    cache = [x.to(E4M3) for x in qkv(2, 2, 1, 40, 16, device=DEVICE)[1:]]
    assert "8 bits" in site(step, q, k, v, cache, torch.tensor(0.3, device=DEVICE), torch.tensor(5, device=DEVICE))[2]


def test_wide_heads_in_a_prompt():
    def attend(q, k, v, scales):
        return causal(q, k.to(q.dtype) * scales, v.to(q.dtype) * scales)

    q, k, v = qkv(1, 2, 20, 37, 160, device=DEVICE)
    assert "8 bits" in site(attend, q, k.to(E4M3), v.to(E5M2), torch.rand(160, device=DEVICE), kernel="flash")[2]


NEAR_MISSES = {
    "a zero point": lambda x, s, table, dtype: (x[table].to(dtype) - 1) * 0.25,
    "rounded more coarsely": lambda x, s, table, dtype: (x[table].half() * s[0, 0].half()).to(dtype),
    "a divisor": lambda x, s, table, dtype: s[table] / (x[table].to(dtype).abs() + 1),
    "integers": lambda x, s, table, dtype: x[table].view(torch.int8).to(dtype) / 64,
    "another format": lambda x, s, table, dtype: x[table].to(dtype).to(torch.float8_e4m3fnuz).to(dtype),
}


@pytest.mark.parametrize("spelling", NEAR_MISSES)
def test_anything_else_is_widened_as_it_is_written(spelling):
    _, node, reason = site(both(NEAR_MISSES[spelling]), *arguments())
    assert "8 bits" not in reason and not call_of(node).attention.descales


def test_a_cache_that_is_overwritten_meanwhile_is_not_read():
    def attend(q, k, v):
        keys, values = k.to(q.dtype) * 0.5, v.to(q.dtype) * 0.5
        v.copy_(k)
        return attention()(q, keys, values)

    q, k, v = qkv(device=DEVICE)
    assert "8 bits" not in site(attend, q, k.to(E4M3), v.to(E4M3))[2]


def test_a_scale_that_is_learned_gets_its_gradient():
    fn, (q, k, v, scales, *rest) = both(SPELLINGS["by tokens"]), arguments(lengths=(15, 4))
    compiled = torch.compile(fn, backend=attnfuse.backend(kernel="flash", strict=True, then="aot_eager"))
    with torch.enable_grad():
        got, want = (
            torch.autograd.grad(f(q, k, v, scales.requires_grad_(), *rest).sum(), scales) for f in (compiled, fn)
        )
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU's assertion ends the process's work")
def test_a_page_out_of_range_fails_as_in_eager():
    *args, table, lengths = arguments()
    compiled = torch.compile(both(SPELLINGS["by tokens"]), backend=attnfuse.backend(kernel="split_kv", then="eager"))
    with pytest.raises((RuntimeError, IndexError), match=r"index|range|bounds"):
        compiled(*args, table + PAGES, lengths)


def priced(fn, *shape, held=None, grad=False, **options):
    with FakeTensorMode(), torch.set_grad_enabled(grad):
        q, k, v = (x.requires_grad_(grad) for x in qkv(*shape, kv_heads=8, dtype=torch.bfloat16))
        k, v = (x.to(held or x.dtype) for x in (k, v))
        (found,) = attnfuse.explain(fn, target="h100", **options)(q, k, v).sites
    return found


def test_a_step_reads_the_cache_in_place_and_a_long_prompt_widens_it_first():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k.to(q.dtype) * 0.5, v.to(q.dtype) * 0.5, enable_gqa=True)

    step, prompt = (priced(attend, *shape, 8192, 128, held=E4M3) for shape in ((16, 32, 1), (1, 32, 8192)))
    assert step.kernel == "split_kv" and "8 bits" in step.reason and "8 bits" not in prompt.reason
    assert step.candidates["split_kv"] < 0.65 * priced(attention(), 16, 32, 1, 8192, 128).candidates["split_kv"]


@pytest.mark.parametrize(
    ("queries", "keys", "options", "takes"),
    [
        (16384, 16384, {"precision": "fp8"}, True),
        (16384, 16384, {}, False),
        (16384, 16384, {"precision": "fp8", "grad": True}, False),
        (256, 256, {"precision": "fp8"}, False),
        (1, 16384, {"precision": "fp8"}, False),
    ],
)
def test_a_site_is_quantised_only_if_asked_and_if_that_pays(queries, keys, options, takes):
    found = priced(causal if queries > 1 else attention(), 1, 32, queries, keys, 256, **options)
    assert (found.precision, "in FP8" in found.reason) == ("fp8" if takes else None, takes)


def test_the_reference_rounds_as_the_kernels_do_and_says_so():
    args = qkv(1, 2, 40, 200, 64, dtype=torch.float16)
    (found,) = assert_fused(causal, *args, kernel="reference", precision="fp8").sites
    rounded = torch.compile(causal, backend=attnfuse.backend(kernel="reference", precision="fp8", then="eager"))(*args)
    assert found.precision == "fp8" and 0.01 < (rounded - causal(*args)).norm() / rounded.norm() < 0.045


def test_another_precision_is_refused():
    with pytest.raises(OptionError, match="precision must be one of None, 'fp8', not 'fp4'"):
        attnfuse.backend(precision="fp4")
