"""A call that is like earlier ones repeats their launches. Without a GPU, those are noted and not run."""

import contextlib
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from attnfuse import functional
from attnfuse.functional import arguments, replay
from attnfuse.kernels import direct
from attnfuse.kernels.launch import Launch, Tiling
from attnfuse.rewriter import spec
from tests.support import DEVICE, GPU, needs_gpu

without_gpu = pytest.mark.skipif(GPU, reason="stands in for the launcher")


def normal(*shape):
    return torch.randn(shape, dtype=torch.float16, device=DEVICE)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def dense(n=32, d=16):
    return [normal(2, n, 2, d) for _ in range(3)]


def varlen(n=32, d=16):
    return [*(x.flatten(0, 1) for x in dense(n, d)), ints(0, n - 3, 2 * n), ints(0, n, 2 * n), n + 3, n]


def appending():
    return [normal(2, 1, 2, 16), *dense(256)[:2], *dense(1)[:2], normal(256, 4), normal(256, 4), ints(200, 7)]


CASES = {
    "dense": (functional.flash_attn_func, dense, {"causal": True}),
    "long": (functional.flash_attn_func, lambda: dense(4096, 128), {"causal": True}),
    "packed": (functional.flash_attn_qkvpacked_func, lambda: [normal(1, 64, 3, 2, 192)], {"return_attn_probs": True}),
    "varlen": (functional.flash_attn_varlen_func, lambda: varlen(4096, 128), {"window_size": (900, 0)}),
    "append": (functional.flash_attn_with_kvcache, appending, {"num_splits": 2, "return_softmax_lse": True}),
    "mla": (functional.mla_decode, lambda: [normal(2, 1, 4, 80), normal(2, 64, 80), None, ints(9, 64), 64], {}),
}


@pytest.fixture(autouse=True)
def checked(monkeypatch):
    """Gets an entry for each call that is not replayed. The second call is recorded."""
    calls, real = [], arguments.operands
    monkeypatch.setattr(spec, "_prepared", {})
    monkeypatch.setattr(replay, "RECORDED", 2)
    monkeypatch.setattr(arguments, "operands", lambda *args: calls.append(None) or real(*args))
    return calls


def addresses(x):
    if isinstance(x, tuple):
        return [address for part in x for address in addresses(part)]
    return [x if x is None or isinstance(x, int) else x.data_ptr()]


@pytest.fixture
def launches(monkeypatch):
    found = []

    def bind(self, *tensors):
        def start(*args):
            found.append((self, addresses(args)))

        self.run = direct.Direct(start, [hasattr(x, "base") or None for x in tensors], lambda *_: None)
        self.run(*tensors)

    if not GPU:
        monkeypatch.setattr(Launch, "_interpret", bind)
        monkeypatch.setattr(direct, "encoded", lambda _, address: [address])
    return found


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def tensors_of(values):
    return [x for x in values if isinstance(x, torch.Tensor)]


def warm(fn, *args, **options):
    for _ in range(3):
        fn(*args, **options)


@contextlib.contextmanager
def hook(seen):
    triton.knobs.runtime.launch_enter_hook.add(seen.append)
    try:
        yield
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(seen.append)


@without_gpu
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", CASES)
def test_a_replay_launches_what_the_call_does(name, mode, launches, checked):
    fn, make, options = CASES[name]

    def trace(fn):
        launches.clear()
        results = as_tuple(fn(*args, **options))
        held, scratch = [*tensors_of(args), *results], {}

        def place(address):
            inside = [
                (at, address - x.data_ptr()) for at, x in enumerate(held) if 0 <= address - x.data_ptr() < x.nbytes
            ]
            return inside or scratch.setdefault(address, len(scratch))

        places = [(launch, [x and place(x) for x in given]) for launch, given in launches]
        return places, [(x.shape, x.stride(), x.dtype, x.is_inference()) for x in results]

    with mode():
        warm(fn, *make(), **options)
        args = make()
        assert trace(fn) == trace(fn.__wrapped__)
    assert len(checked) == 3


@without_gpu
def test_arguments_that_were_one_tensor_may_part(launches):
    q, k, v = dense()
    warm(functional.flash_attn_func, q, q, q)
    functional.flash_attn_func(q, k, v)
    assert launches[-1][1][:3] == addresses((q, k, v))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_to_a_cache_is_counted(mode, launches, checked):
    args = appending()
    with mode():
        warm(functional.flash_attn_with_kvcache, *args)
    assert ([x._version for x in args[:4]], len(checked)) == ([0, 3, 3, 0], 2)


def test_no_tensor_is_kept(launches):
    args = dense()
    warm(functional.flash_attn_func, *args)
    storage = weakref.ref(args[0].untyped_storage())
    del args
    gc.collect()
    assert storage() is None


@pytest.mark.parametrize(
    "context",
    [
        functional.check_indices,
        forward_ad.dual_level,
        torch.autograd.profiler.profile,
        lambda: FlopCounterMode(display=False),
        lambda: torch.device(DEVICE),
        lambda: torch.autocast(DEVICE, torch.float16),
        lambda: hook([]),
    ],
)
def test_what_could_tell_gets_the_whole_call(context, launches, checked):
    args = dense()
    warm(functional.flash_attn_func, *args)
    with context():
        functional.flash_attn_func(*args)
    assert len(checked) == 3


def test_a_call_that_differs_is_checked(launches, checked):
    q, k, v = dense()
    attend = functional.flash_attn_func
    warm(attend, q, k, v, window_size=(1, 0))
    for args, window in [((q, k, v), (1.0, 0)), ((q, k.bfloat16(), v), (1, 0)), ((q, k, v.to("meta")), (1, 0))]:
        with pytest.raises((TypeError, ValueError), match="attnfuse"):
            attend(*args, window_size=window)
    checked.clear()
    for other in (normal(q.numel() + 1)[1:].view(q.shape), normal(2, 2, 32, 16).transpose(1, 2), q._neg_view()):
        attend(other, k, v, window_size=(1, 0))
    with torch.enable_grad():
        assert attend(q.requires_grad_(), k, v, window_size=(1, 0)).requires_grad
    assert len(checked) == 4


@without_gpu
def test_freed_memory_is_not_replayed(launches, checked):
    q, k, v = dense()
    warm(functional.flash_attn_func, q, k, v)
    k.untyped_storage().resize_(0)
    with contextlib.suppress(RuntimeError):  # as its views raise
        functional.flash_attn_func(q, k, v)
    assert len(checked) == 3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_call_that_does_more_than_launch_is_not_replayed(mode, launches, checked):
    q, k, v = dense()
    with mode():
        warm(functional.flash_attn_func, q, k, v, dropout_p=0.5)
        warm(functional.flash_attn_func, normal(2, 32, 2, 32)[..., ::2], k, v)
        warm(functional.flash_attn_with_kvcache, q, k, v, cache_seqlens=5)
    assert len(checked) == 9


def test_the_recorded_call_gives_its_result():
    args = dense(4)
    first, *rest = (functional.flash_attn_func(*args, causal=True) for _ in range(3))
    assert all(torch.equal(first, x) for x in rest)


def test_a_thread_with_no_context_gets_one(monkeypatch):
    def encode(descriptor, *_):
        if not bound:
            raise RuntimeError("Triton Error [CUDA]: Failed to create tensor map descriptor: invalid device context")
        if descriptor.base.data_ptr() % 16:
            raise RuntimeError("Triton Error [CUDA]: Failed to create tensor map descriptor: invalid argument")
        return [descriptor.base.data_ptr()]

    bound, x = [], normal(16, 16)
    monkeypatch.setattr(direct.nvidia, "make_tensordesc_arg", encode)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "set_device", bound.append)
    form = direct.Map(Tiling.of(x, (16, 16), False).over(x), None)
    assert direct.encoded(form, 32) == [32]
    with pytest.raises(RuntimeError, match="invalid argument"):
        direct.encoded(form, 33)
    assert bound == [3]


@needs_gpu
@pytest.mark.parametrize("earlier", [1, 2])
def test_a_call_may_be_the_first_work_of_its_thread(earlier):
    fn, make, options = CASES["long"]
    args = make()
    for _ in range(earlier):
        want = fn(*args, **options)
    fn.__wrapped__(*args, **options)  # leaves memory for the result with the allocator
    direct.encoded.cache_clear()
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(fn, *args, **options).result(), want)


@needs_gpu
@pytest.mark.parametrize("name", CASES)
def test_each_way_to_launch_gives_the_same(name, checked):
    fn, make, options = CASES[name]
    warm(fn, *make(), **options)
    args, seen = make(), []

    def results(fn):
        own = [x.clone() if isinstance(x, torch.Tensor) else x for x in args]
        return [*as_tuple(fn(*own, **options)), *tensors_of(own)]

    with ThreadPoolExecutor(1) as pool:
        found = [results(fn), pool.submit(results, fn).result()]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # on a stream of its own
        found.append(results(fn))
    graph.replay()
    assert len(checked) == 2
    found.append(results(fn.__wrapped__))
    with hook(seen):
        want = results(fn)
    assert seen
    assert all(torch.equal(a, b) for got in found for a, b in zip(got, want, strict=True))
