"""What the tests share. Kernels run on the GPU if there is one, and in Triton's interpreter if not."""

import math

import pytest
import torch

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if GPU else [])]
INF = math.inf
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


def qkv(b=2, h=3, nq=5, nk=7, d=8, *, kv_heads=None, dv=None, dtype=torch.float32, device="cpu"):
    shapes = (b, h, nq, d), (b, kv_heads or h, nk, d), (b, kv_heads or h, nk, dv or d)
    return tuple(torch.randn(shape).to(device, dtype) for shape in shapes)


def fixed(*shape, draw=torch.randn):
    """Random numbers for a module's constants, the same in every process.

    Every dtype holds them exactly. Rounded, one might cross a program's corner and get another gradient than in fp64.
    """
    return draw(shape, generator=torch.Generator().manual_seed(0)).bfloat16().half().float()


def grid(scores):
    """Query positions as a column, key positions as a row."""
    rows, columns = (torch.arange(n, device=scores.device) for n in scores.shape[-2:])
    return rows[:, None], columns[None, :]


def repeat_kv(x, group):
    b, h, n, d = x.shape
    return x[:, :, None].expand(b, h, group, n, d).reshape(b, h * group, n, d)


def attention(program=lambda scores: scores):
    """Hand-written attention whose scaled scores pass through `program(scores, *extras)`."""

    def attend(q, k, v, *extras):
        k, v = (repeat_kv(x, q.shape[1] // x.shape[1]) for x in (k, v))
        return program(q @ k.mT * q.shape[-1] ** -0.5, *extras).softmax(-1).to(v.dtype) @ v

    return attend


def masked(predicate, fill=-INF):
    """Attention that keeps the keys for which `predicate(i, j, *extras)` holds. "min" fills with finfo.min."""

    def program(scores, *extras):
        value = torch.finfo(scores.dtype).min if fill == "min" else fill
        return scores.masked_fill(~predicate(*grid(scores), *extras), value)

    return attention(program)


causal = masked(lambda i, j: j <= i)


class Spy:
    """A `then` backend that keeps the graphs that it gets."""

    def __init__(self, then="eager"):
        self.then, self.graphs = torch._dynamo.lookup_backend(then), []

    def __call__(self, module, inputs, **_):
        compiled = self.then(module, inputs)  # which may have Dynamo start the frame again
        self.graphs.append(module)
        return compiled

    def __deepcopy__(self, memo):  # transformers copies its compile configuration
        return self

    def nodes(self, word):
        modules = (m for graph in self.graphs for m in graph.modules() if isinstance(m, torch.fx.GraphModule))
        return [n for m in modules for n in m.graph.nodes if n.op.startswith("call") and word in str(n.target)]


def description(fn, *args):
    """The description of the one attention in `fn`, after checking that it gives eager's values."""
    from attnfuse.testing import assert_fused

    spy = Spy()
    assert_fused(fn, *args, kernel="reference", strict=True, then=spy)
    (node,) = spy.nodes("attnfuse.reference")
    return call_of(node).attention


def call_of(node):
    from attnfuse.ir.text import loads

    return loads(node.args[2])


def gradients(fn, args, weight=None):
    """The result, then the gradients of a fixed projection of it by every floating-point argument."""
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() if x.is_floating_point() else x for x in args]
        out = fn(*leaves)
        if weight is None:
            weight = torch.randn(out.shape, generator=torch.Generator().manual_seed(5)).to(args[0].device).half()
        wanted = [x for x in leaves if x.requires_grad]
        return [out.detach(), *torch.autograd.grad(out, wanted, weight.to(out.dtype), materialize_grads=True)]


def assert_trains(fn, *args, reference=None, weight=None, **options):
    """Fuses `fn`, and holds its result to twice eager's own error against fp64, and its gradients to three times."""
    import attnfuse

    spy = Spy(options.pop("then", "aot_eager"))
    backend = attnfuse.backend(then=spy, strict=True, **options)
    got = gradients(torch.compile(fn, backend=backend, fullgraph=True), args, weight)
    assert not spy.nodes("softmax")
    assert spy.nodes("aten.scaled_dot_product" if options.get("kernel") == "sdpa" else "attnfuse")
    assert_as_exact(got, reference or fn, args, weight)
    return spy


def assert_as_exact(got, fn, args, weight=None):
    """Holds what `gradients` gave to the limits of `assert_trains`."""
    eager = gradients(fn, args, weight)
    exact = gradients(fn, [x.double() if x.is_floating_point() else x for x in args], weight)
    for at, (ours, theirs, true) in enumerate(zip(got, eager, exact, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        allowed = (3 if at else 2) * (theirs - true).abs().max() + 1e-5 * true.abs().max()
        assert (error := (ours - true).abs().max()) <= allowed, f"result {at}: {error:.3g} is over {allowed:.3g}"
