"""A call that is like earlier ones repeats their steps."""

import contextlib
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import triton
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from attnfuse import functional
from attnfuse.functional import arguments, indices
from attnfuse.ir.view import View
from attnfuse.kernels import direct
from attnfuse.kernels.launch import Tiling
from attnfuse.kernels.steps import Steps
from attnfuse.runtime import append, eager
from tests.kernels import steer
from tests.support import DEVICE, GPU, gradients, needs_gpu

LONG = (4096, 128) if GPU else (40, 64)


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
    "long": (functional.flash_attn_func, lambda: dense(*LONG), {"causal": True}),
    "packed": (functional.flash_attn_qkvpacked_func, lambda: [normal(1, 64, 3, 2, 192)], {"return_attn_probs": True}),
    "varlen": (functional.flash_attn_varlen_func, lambda: varlen(*LONG), {"window_size": (900, 0)}),
    "append": (functional.flash_attn_with_kvcache, appending, {"num_splits": 2, "return_softmax_lse": True}),
    "mla": (functional.mla_decode, lambda: [normal(2, 1, 4, 80), normal(2, 64, 80), None, ints(9, 64), 64], {}),
}


@pytest.fixture(autouse=True)
def checked(monkeypatch):
    """Gets an entry for each call that is not replayed."""
    calls, real = [], arguments.operands
    steer.forget(monkeypatch.setattr)
    monkeypatch.setattr(indices, "on_host", lambda q: indices.wanted())  # as on a GPU
    monkeypatch.setattr(arguments, "operands", lambda *args, **more: calls.append(None) or real(*args, **more))
    return calls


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


def results(fn, args, options):
    """With all that the call may write to."""
    own = [x.clone() if isinstance(x, torch.Tensor) else x for x in args]
    return [*as_tuple(fn(*own, **options)), *tensors_of(own)]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.crossed
def test_a_replay_gives_what_a_first_call_does(name, mode, checked, monkeypatch):
    fn, make, options = CASES[name]
    with mode():
        for _ in range(2):
            results(fn, make(), options)
        got = results(fn, args := make(), options)
        assert len(checked) == 1
        steer.forget(monkeypatch.setattr)
        for a, b in zip(got, results(fn, args, options), strict=True):
            assert torch.equal(a, b) and (a.stride(), a.is_inference()) == (b.stride(), b.is_inference())


def test_gradients_and_dropout_are_replayed(checked, monkeypatch):
    def step(args):
        torch.manual_seed(1)
        return gradients(partial(functional.flash_attn_func, dropout_p=0.5, deterministic=True), args)

    warm(step, dense())
    got = step(args := dense())
    assert len(checked) == 1
    steer.forget(monkeypatch.setattr)
    assert all(map(torch.equal, got, step(args)))


def test_arguments_that_were_one_tensor_may_part():
    q, k, v = dense()
    warm(functional.flash_attn_func, q, q, q)
    assert torch.equal(functional.flash_attn_func(q, k, v), functional.flash_attn_func.__wrapped__(q, k, v))


def test_more_kinds_of_call_than_are_tried_first_take_turns(checked):
    attend, window = functional.flash_attn_func, [0, 0]
    for _ in range(4):
        for window[0], scale in ((1, 0.5), (2, 0.5), (2, 1), (5, None), (1, None)):
            args = dense(8)
            got = attend(*args, softmax_scale=scale, window_size=window)
            assert torch.equal(got, attend.__wrapped__(*args, softmax_scale=scale, window_size=window))
    assert len(checked) == 5 + 4 * 5


def test_keywords_in_another_order_keep_their_meaning():
    (q, k, v), attend = dense(), functional.flash_attn_func
    warm(attend, q, k=k, v=v)
    assert torch.equal(attend(q, v=k, k=v), attend.__wrapped__(q, v, k))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_to_a_cache_is_counted(mode, checked):
    args = appending()
    with mode():
        warm(functional.flash_attn_with_kvcache, *args)
    assert ([x._version for x in args[:4]], len(checked)) == ([0, 3, 3, 0], 1)


def test_a_write_is_noted_while_another_thread_compiles(monkeypatch):
    def write(*given):
        with monkeypatch.context() as patch:
            patch.setattr(torch.compiler, "is_compiling", lambda: True)
            return real(*given)

    real, attend = append._launch, functional.flash_attn_with_kvcache
    monkeypatch.setattr(append, "_launch", write)
    warm(attend, *appending())
    assert all(map(torch.equal, results(attend, args := appending(), {}), results(attend.__wrapped__, args, {})))


def test_a_call_in_another_mode_soon_passes_the_guards(monkeypatch):
    args = dense()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            warm(functional.flash_attn_func, *args)
    monkeypatch.setattr(eager, "_describe", None)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert functional.flash_attn_func(*args).is_inference() == (mode is torch.inference_mode)


def test_no_tensor_is_kept():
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
    ],
)
def test_what_could_tell_gets_the_whole_call(context, checked):
    args = dense()
    warm(functional.flash_attn_func, *args)
    with context():
        functional.flash_attn_func(*args)
    assert len(checked) == 2


@pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage)")
def test_a_call_that_differs_is_checked(checked):
    q, k, v = dense()
    attend = functional.flash_attn_func
    warm(attend, q, k, v, window_size=(1, 0))
    for args, window in [((q, k, v), (1.0, 0)), ((q, k.bfloat16(), v), (1, 0)), ((q, k, v.to("meta")), (1, 0))]:
        with pytest.raises((TypeError, ValueError), match="attnfuse"):
            attend(*args, window_size=window)
    for other in (q.to_sparse(), q[0, 0].to_sparse_csr(), torch.nested.nested_tensor([q[0], q[1, :5]])):
        with pytest.raises((TypeError, ValueError, RuntimeError)):
            attend(other, k, v, window_size=(1, 0))
    checked.clear()
    for other in (normal(q.numel() + 1)[1:].view(q.shape), normal(2, 2, 32, 16).transpose(1, 2), q._neg_view()):
        attend(other, k, v, window_size=(1, 0))
    with torch.enable_grad():
        assert attend(q.requires_grad_(), k, v, window_size=(1, 0)).requires_grad
    assert len(checked) == 4


def test_a_flag_that_is_a_tensor_is_read_again():
    args = dense()
    warm(functional.flash_attn_func, *args, causal=torch.tensor(True))
    assert torch.equal(*(functional.flash_attn_func(*args, causal=x) for x in (torch.tensor(False), False)))


@pytest.mark.parametrize("start", [0, 1])
def test_freed_memory_is_not_read(start):
    (q, _, v), k = dense(), normal(2, 2, 32, 2, 16)[start]
    warm(functional.flash_attn_func, q, k, v)
    k.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has been freed"):
        functional.flash_attn_func(q, k, v)


def test_a_copy_of_strided_channels_is_made_again():
    _, k, v = dense()
    for _ in range(3):
        q = normal(2, 32, 2, 32)[..., ::2]
        assert torch.equal(functional.flash_attn_func(q, k, v), functional.flash_attn_func(q.contiguous(), k, v))


def test_a_hook_hears_of_a_replayed_launch(monkeypatch):
    args, heard, real = dense(), [], Steps._run
    warm(functional.flash_attn_func, *args)
    monkeypatch.setattr(Steps, "_run", lambda *given: heard.append(None) or real(*given))
    functional.flash_attn_func(*args)
    with hook([]):
        functional.flash_attn_func(*args)
    assert len(heard) == 1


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
    form = direct.Map(Tiling.of(View.of(x), (16, 16), False).over(x), None)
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
    run, seen = partial(results, args=make(), options=options), []
    with ThreadPoolExecutor(1) as pool:
        found = [run(fn), pool.submit(torch.no_grad()(run), fn).result()]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # on a stream of its own
        found.append(run(fn))
    graph.replay()
    assert len(checked) == 1
    found.append(run(fn.__wrapped__))
    with hook(seen):
        want = run(fn)
    assert seen
    assert all(torch.equal(a, b) for got in found for a, b in zip(got, want, strict=True))
