"""flash-attn's conventions as plain loops, which share no code with attnfuse, and the accuracy rule."""

import itertools
import math

import pytest
import torch

from attnfuse.functional import caches, calls, indices
from tests.support import DEVICE, DTYPES, GPU

KERNELS = [(DEVICE, dtype) for dtype in DTYPES]
HALF = (DEVICE, torch.float16)
ON_CPU = ("cpu", torch.bfloat16)  # which the interpreter cannot run
ROUTES = [HALF, ON_CPU]


def routes(places=ROUTES):
    return pytest.mark.parametrize("place", places, ids=lambda place: f"{place[0]}-{str(place[1])[6:]}")


def cases(*lists):
    """Each case on both routes. The interpreter is slow, so it takes the dtypes in turn; a GPU takes them all."""
    found = []
    for at, case in enumerate(lists):
        places = [*(KERNELS if GPU else [KERNELS[(at + 1) % 2]]), ON_CPU]
        found += [pytest.param(place, *case, id=f"{at}-{place[0]}-{str(place[1])[6:]}") for place in places]
    return found


def without_kernels(monkeypatch):
    for module in (calls, caches):
        monkeypatch.setattr(module, "uses_kernels", lambda q: q.is_cuda)


def unchecked(monkeypatch):
    """Leaves the interpreter only its clamps, as for the programs that run on until an assertion has stopped them."""
    if GPU:
        pytest.skip("only the interpreter can run past a failed assertion")
    monkeypatch.setattr(indices, "on_host", lambda _: False)
    for module in ("checks", "append"):
        monkeypatch.setattr(f"attnfuse.kernels.{module}.require", lambda *_: None)


def randn(place, *shape):
    return torch.randn(shape).to(*place)


def ints(place, values):
    return torch.tensor(values, dtype=torch.int32, device=place[0])


def offsets(place, lengths, start=0):
    return ints(place, list(itertools.accumulate(lengths, initial=start)))


def one(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, slopes=None, **more):
    """One sequence, [tokens, heads, size], head by head in its own dtype: out, lse [heads, queries] and weights."""
    own = torch.arange(len(q), device=q.device)[:, None] + (0 if more.get("top_left") else len(k) - len(q))
    ahead = torch.arange(len(k), device=q.device) - own
    hidden = (ahead > 0) & causal
    if window_size[0] >= 0:
        hidden = hidden | (ahead < -window_size[0])
    if window_size[1] >= 0:
        hidden = hidden | (ahead > window_size[1])
    blind, found = hidden.all(-1, keepdim=True), []
    for head in range(q.shape[1]):
        keys, values = (x[:, head // (q.shape[1] // k.shape[1])] for x in (k, v))
        scores = q[:, head] @ (keys * (q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale)).T
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        if slopes is not None:
            scores = scores - (slopes[head].double() * ahead.abs()).to(q.dtype)
        scores = scores.masked_fill(hidden & ~blind, -math.inf)
        weights = used = scores.softmax(-1).masked_fill(blind, 0.0)
        if "kept" in more:
            used = weights * more["kept"][head, : len(q), : len(k)] / (1 - more["dropout_p"])
        found.append((used @ values, scores.logsumexp(-1).masked_fill(blind[:, 0], -math.inf), weights))
    outs, lses, weights = zip(*found, strict=True)
    return torch.stack(outs, 1), torch.stack(lses), torch.stack(weights)


def each(qs, ks, vs, alibi_slopes=None, kept=None, **options):
    """Lists, by sequence, of the three results of `one`."""
    found = []
    for at, operands in enumerate(zip(qs, ks, vs, strict=True)):
        slopes = alibi_slopes if alibi_slopes is None or alibi_slopes.ndim == 1 else alibi_slopes[at]
        found.append(one(*operands, slopes=slopes, **options, **({} if kept is None else {"kept": kept[at]})))
    return list(zip(*found, strict=True))


def dense(q, k, v, **options):
    return tuple(map(torch.stack, each(q, k, v, **options)[:2]))


def cut(x, ends):
    return [x[start:stop] for start, stop in itertools.pairwise(ends.tolist())]


def ragged(q, k, v, cu_q, cu_k, **options):
    outs, lses, _ = each(cut(q, cu_q), cut(k, cu_k), cut(v, cu_k), **options)
    around, pad = (int(cu_q[0]), len(q) - int(cu_q[-1])), torch.nn.functional.pad
    return pad(torch.cat(outs), (0, 0, 0, 0, *around)), pad(torch.cat(lses, 1), around, value=-math.inf)


def results(fn, args, backward):
    """What `fn` gives, then the gradients of a fixed projection of all of it."""
    with torch.set_grad_enabled(backward):
        leaves = [x.detach().requires_grad_(backward) for x in args]
        found = fn(*leaves)
        found = [found] if isinstance(found, torch.Tensor) else list(found)
        if not backward:
            return found, []
        generator = torch.Generator().manual_seed(5)
        pulls = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in found]
        return [x.detach() for x in found], torch.autograd.grad(found, leaves, pulls, materialize_grads=True)


def assert_close(ours, plain, exact, factor=2, what="result"):
    assert ours.shape == exact.shape, what
    assert torch.equal(ours == -math.inf, exact == -math.inf), what
    if (finite := exact != -math.inf).any():
        ours, plain, exact = ours[finite], plain[finite], exact[finite]
        assert (ours - exact).abs().max() <= factor * (plain - exact).abs().max() + 1e-5 * exact.abs().max(), what


def assert_accurate(fn, loop, *args, backward=True):
    """Results within twice the error that the loop has in their dtype against fp64, and gradients three times."""
    doubles = [x.double() for x in args]
    ours, plain, exact = (results(f, given, backward) for f, given in ((fn, args), (loop, args), (loop, doubles)))
    assert ours[0][0].dtype == args[0].dtype
    for part, (factor, what) in enumerate(((2, "result"), (3, "gradient"))):
        for at, three in enumerate(zip(ours[part], plain[part], exact[part], strict=True)):
            assert_close(*three, factor, f"{what} {at}")
    return ours


def guarded(x, fill=math.nan, band=4096):
    """A copy of `x` in the middle of a larger buffer, and a function that says whether the rest is untouched."""
    buffer = x.new_full((x.numel() + 2 * band,), fill)
    inner = buffer[band:-band].view(x.shape).copy_(x)
    return inner, lambda: all(
        rest.allclose(x.new_tensor(fill), equal_nan=True) for rest in (buffer[:band], buffer[-band:])
    )


def turn(x, cos, sin, position, interleaved):
    """Rotary embedding of one token, [heads, size], as a product of complex numbers."""
    half = cos.shape[1]
    real = torch.arange(half) * (2 if interleaved else 1)
    imaginary = real + (1 if interleaved else half)
    out, (c, s) = x.double().clone(), (table[position].double() for table in (cos, sin))
    product = torch.complex(out[:, real], out[:, imaginary]) * torch.complex(c, s)
    out[:, real], out[:, imaginary] = product.real, product.imag
    return out.to(x.dtype)


def angles(place, positions, half):
    angle = torch.rand(positions, half) * 2 * math.pi
    return angle.cos().to(*place), angle.sin().to(*place)


def paged(place, sequences, page_size, width, heads, size):
    """Shuffled pages that hold these (k, v), with NaN in all other slots and wild numbers in unused table entries."""
    pages = torch.randperm(len(sequences) * width + 1)
    caches = torch.full((2, len(pages), page_size, heads, size), math.nan).to(*place)
    table = pages[1:].view(-1, width).to(place[0], torch.int32)
    for row, pair in zip(table, sequences, strict=True):
        at = torch.arange(len(pair[0]), device=place[0])
        caches[:, row[at // page_size], at % page_size] = torch.stack(pair)
        row[math.ceil(len(at) / page_size) :] = 2**30
    return caches[0], caches[1], table
