"""Close calls are timed. With no GPU the interpreter runs the kernels, and in any case the test says what they took."""

import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import attnfuse
from attnfuse.cost_model import profiles, pytorch
from attnfuse.cost_model.contest import LEAVE, OURS, Contest
from attnfuse.cost_model.cost import Cost
from attnfuse.cost_model.problem import Problem
from attnfuse.hf.interface import attention as interface
from attnfuse.rewriter.backend import Backend
from attnfuse.rewriter.report import Report
from attnfuse.runtime import clock, dispatch, stand_ins, switches, trials
from tests.kernels import steer
from tests.support import DEVICE, GPU, attention, gradients, grid, masked, needs_gpu, qkv

H100 = profiles.target("h100")
CLOSE = {"atol": 1e-2, "rtol": 1e-2}


def contest(replayed=False, **costs):
    return Contest(costs, tuple(costs), H100, replayed)


def test_the_host_can_only_rule_a_rewrite_out():
    slow_to_queue = {LEAVE: Cost(20, host=23), "flash": Cost(10, host=38)}
    assert (contest(**slow_to_queue).winner, contest(True, **slow_to_queue).winner) == (LEAVE, "flash")
    assert contest(unchanged=Cost(12, host=58), sdpa=Cost(15, host=23)).winner == LEAVE
    assert contest(unchanged=Cost(12, host=58), sdpa=Cost(15, host=23), flash=Cost(8, host=38)).winner == "flash"
    assert contest(unchanged=Cost(30, host=58), sdpa=Cost(15, host=23), flash=Cost(8, host=38)).winner == "sdpa"
    assert contest(flash=Cost(27, host=29), split_kv=Cost(11, host=38)).winner == "split_kv"


def test_rivals_are_those_within_the_doubt():
    ours = {"flash": Cost(900, doubt=50), "split_kv": Cost(930, doubt=50)}
    assert contest(unchanged=Cost(1000, doubt=50), sdpa=Cost(2000, doubt=50), **ours).rivals() == (LEAVE, "flash")
    assert contest(unchanged=Cost(1100, doubt=50), **ours).rivals() == ()
    assert contest(unchanged=Cost(10, host=23, doubt=5), flash=Cost(10, host=38, doubt=5)).rivals() == ()


def test_a_trial_of_one_kernel_corrects_its_siblings():
    close = contest(unchanged=Cost(1000, doubt=50), flash=Cost(900, 10, doubt=50), split_kv=Cost(930, doubt=50))
    timed = replace(close, factors=((LEAVE, 1.0), ("flash", 2.0)))
    assert (timed.winner, timed.prices["flash"], timed.measured) == (LEAVE, 1810, (LEAVE, "flash"))


def test_doubt_grows_away_from_what_was_timed():
    def doubt(problem, device):
        cost = pytorch.price(problem, pytorch.Usage(), device)
        return cost.doubt / cost.kernels

    common, odd = Problem(64, 1, 2048, 2048, 128, 128, 2, -2047, 2047), Problem(3, 50, 5, 9, 8, 8, 2, -4, 8)
    assert doubt(common, H100) < 0.1 < 0.2 < doubt(odd, H100) <= doubt(common, profiles.target("a100"))


@pytest.mark.parametrize("on", [["MATH"], ["MATH", "FLASH_ATTENTION"], ["MATH", "EFFICIENT_ATTENTION"]])
@pytest.mark.parametrize("dv", [64, 32])
def test_pytorch_is_asked_which_kernel_it_would_run(on, dv):
    args = qkv(1, 2, 32, 32, 64, dv=dv, dtype=torch.bfloat16, device=DEVICE)
    with sdpa_kernel([getattr(SDPBackend, name) for name in on]):
        device = switches.live(args[0].device, switches.now())
        named = pytorch.backend(Problem(2, 1, 32, 32, 64, dv, 2, -31, 31), pytorch.Usage(), device)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            F.scaled_dot_product_attention(*args)
    assert any(named in event.name and "scaled_dot_product" in event.name for event in profile.events())


class Bench:
    """`ours` is the time of our kernels, where PyTorch's take 100 µs."""

    def __init__(self, monkeypatch, folder):
        self.ours, self.timed, self.folder, self.patch = 50.0, [], folder, monkeypatch
        uncertain = replace(profiles.interpreted(), calibration=None, host=0.0)
        monkeypatch.setattr(profiles, "of", lambda where: uncertain)
        monkeypatch.setattr(dispatch, "profile", lambda where: (switches.live(where, switches.now()), False))
        monkeypatch.setattr(Contest, "rivals", lambda self: tuple(n for n in (LEAVE, "sdpa", *OURS) if n in self._pair))
        monkeypatch.setattr(Contest, "_pair", property(self._pair), raising=False)
        monkeypatch.setattr(trials, "_TIMED", DEVICE)
        monkeypatch.setattr(trials, "_ROUNDS", 1)
        monkeypatch.setattr(clock, "gpu_time", self._time)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        monkeypatch.setenv("ATTNFUSE_PROFILES", str(folder))
        monkeypatch.delenv("ATTNFUSE_TRIALS")
        real = stand_ins.launch
        monkeypatch.setattr(stand_ins, "launch", lambda *args: self._launched.append(args) or real(*args))
        self._launched = []
        self.new_process()

    @staticmethod
    def _pair(contest):
        ranked = sorted(contest.allowed, key=contest.merits().get)
        return [n for n in ranked if n not in OURS] + [n for n in ranked if n in OURS][:1] if len(ranked) > 1 else []

    def _time(self, run):
        self._launched.clear()
        results = run()
        assert all(x.isfinite().all() for x in (results if isinstance(results, tuple) else [results]))
        self.timed.append((bool(self._launched), results))
        return self.ours if self._launched else 100.0

    def new_process(self):
        self.patch.setattr(trials, "_known", {})
        steer.forget(self.patch.setattr)
        self.timed.clear()

    def site(self, fn, *args, trains=False, dynamic=False, **options):
        torch._dynamo.reset()
        report = Report()
        fused = torch.compile(
            fn, backend=Backend({"then": "aot_eager", "strict": True, **options}, report), dynamic=dynamic
        )
        torch.testing.assert_close(*(gradients(f, args) if trains else f(*args) for f in (fused, fn)), **CLOSE)
        self.report = report
        return report.sites[0]


@pytest.fixture
def bench(monkeypatch, tmp_path):
    if not GPU:
        monkeypatch.setattr("attnfuse.rewriter.choose.why_no_triton", lambda *_: None)
    return Bench(monkeypatch, tmp_path)


def operands(**sizes):
    return qkv(**{"b": 2, "h": 2, "nq": 24, "nk": 24, "d": 16} | sizes, dtype=torch.float16, device=DEVICE)


def plain(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(("time", "wins"), [(50.0, True), (200.0, False)])
def test_the_clock_decides_and_the_report_says_so(bench, time, wins, trains):
    bench.ours = time
    site = bench.site(plain, *operands(), trains=trains)
    assert (site.kernel in OURS) == wins and "measured" in site.reason
    assert LEAVE in site.measured and site.candidates[LEAVE] == pytest.approx(100)
    assert "unchanged 100*" in str(bench.report) and "* measured" in str(bench.report)
    assert {ours for ours, _ in bench.timed} == {False, True}
    assert all(isinstance(results, tuple) == trains for _, results in bench.timed)  # the gradients


def test_the_answer_is_kept_on_disk(bench):
    first = bench.site(plain, *operands())
    bench.new_process()
    bench.ours = 200.0
    assert bench.site(plain, *operands()) == first and not bench.timed
    assert bench.site(plain, *operands(nq=32, nk=32)).kernel is None


@pytest.mark.parametrize("damage", ["", "[1]", "null", json.dumps(dict.fromkeys((LEAVE, "sdpa", *OURS), -1))])
def test_a_damaged_answer_is_measured_again(bench, damage):
    first = bench.site(plain, *operands())
    (path,) = bench.folder.glob("*/*")
    path.write_text(damage)
    bench.new_process()
    assert bench.site(plain, *operands()) == first and bench.timed


def test_a_folder_that_cannot_be_written(bench, monkeypatch):
    monkeypatch.setenv("ATTNFUSE_PROFILES", __file__)
    assert bench.site(plain, *operands()).measured


@pytest.mark.parametrize("why", ["deterministic", "algorithms", "capture", "switch", "ranks", "pinned"])
def test_when_nothing_is_timed(bench, monkeypatch, request, why):
    if why == "capture":
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    elif why == "switch":
        monkeypatch.setenv("ATTNFUSE_TRIALS", "0")
    elif why == "algorithms":
        torch.use_deterministic_algorithms(True)
        request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    elif why == "ranks":
        monkeypatch.setattr(trials, "_ranks", lambda: 2)
    options = {"deterministic": {"deterministic": True}, "pinned": {"kernel": "flash"}}.get(why, {})
    site = bench.site(plain, *operands(), **options)
    assert not (site.measured or bench.timed or "measured" in site.reason or list(bench.folder.iterdir()))


def test_a_trial_that_fails_leaves_the_prediction(bench, monkeypatch):
    monkeypatch.setattr(clock, "gpu_time", lambda run: 1 / 0)
    with pytest.warns(UserWarning, match="could not time .*ZeroDivisionError"):
        assert "predicted" in bench.site(plain, *operands()).reason


def two_products(q, k, v, rope):
    return F.scaled_dot_product_attention(q, torch.cat([k[..., :32], rope.expand(*k.shape[:-1], 16)], -1), v)


def lengths():
    return torch.tensor([20, 7], device=DEVICE)[:, None, None, None]


def table_of(scores, table, places):
    return scores + table[places][: scores.shape[-2], : scores.shape[-1]]


SITES = {
    "groups": lambda: (attention(), *operands(h=4, kv_heads=2)),
    "keep": lambda: (masked(lambda i, j, keep: keep), *operands(), torch.arange(24, device=DEVICE) < lengths()),
    "hide": lambda: (masked(lambda i, j, hide: ~hide), *operands(), torch.arange(24, device=DEVICE) >= lengths()),
    "lengths": lambda: (masked(lambda i, j, count: j < count), *operands(), lengths()),
    "bias": lambda: (attention(torch.add), *operands(), torch.randn(2, 24, 24, device=DEVICE).half()),
    "table": lambda: (
        attention(table_of),
        *operands(),
        torch.randn(5, device=DEVICE).half(),
        torch.randint(5, (24, 24), device=DEVICE),
    ),
    "rope": lambda: (two_products, *operands(d=48, dv=32), torch.randn(2, 1, 24, 16, device=DEVICE).half()),
    "decode": lambda: (attention(), *operands(h=4, kv_heads=1, nq=1, nk=70)),
}


@pytest.mark.parametrize(("name", "dynamic"), [*((name, False) for name in SITES), ("keep", True)])
def test_stand_ins_serve_each_kind_of_site(bench, name, dynamic):
    fn, *args = SITES[name]()
    state, before = torch.get_rng_state(), [x.clone() for x in args]
    on_gpu = GPU and torch.cuda.get_rng_state()
    assert set(bench.site(fn, *args, dynamic=dynamic).measured) & set(OURS)
    assert torch.equal(state, torch.get_rng_state()) and (not GPU or torch.equal(on_gpu, torch.cuda.get_rng_state()))
    torch.testing.assert_close(args, before, rtol=0, atol=0)


def test_a_mask_that_no_stand_in_shows_is_not_timed(bench):
    def program(scores, rank):
        i, j = grid(scores)
        return scores.masked_fill((rank[j] >= rank[i]) & (i != j), -torch.inf)

    assert not bench.site(attention(program), *operands(), torch.randperm(24, device=DEVICE)).measured


@pytest.mark.parametrize(("time", "launches"), [(50.0, True), (200.0, False)])
def test_the_transformers_interface_times_once_for_nearby_lengths(bench, monkeypatch, time, launches):
    bench.ours, module, ran = time, torch.nn.Module(), []
    real = dispatch.launch
    monkeypatch.setattr(dispatch, "launch", lambda *args: ran.append(args) or real(*args))
    for length in (17, 19, 27):
        args, keep = operands(nq=length, nk=length), torch.arange(length, device=DEVICE) < lengths()
        want = F.scaled_dot_product_attention(*args, keep).transpose(1, 2)
        torch.testing.assert_close(interface(module, *args, keep)[0], want, **CLOSE)
    assert len(bench.timed) == 2 and len(ran) == 3 * launches


def test_a_trial_inside_a_checkpoint_saves_nothing_into_it(bench):
    fused = torch.compile(plain, backend=attnfuse.backend(then="aot_eager", strict=True))
    args = operands()
    got = gradients(lambda *given: checkpoint(fused, *given, use_reentrant=False), args)
    torch.testing.assert_close(got, gradients(plain, args), **CLOSE)
    assert bench.timed


@needs_gpu
@pytest.mark.parametrize("trains", [False, True])
def test_a_real_trial(monkeypatch, tmp_path, trains):
    monkeypatch.setenv("ATTNFUSE_PROFILES", str(tmp_path))
    monkeypatch.delenv("ATTNFUSE_TRIALS")
    monkeypatch.setattr(Contest, "rivals", lambda self: (LEAVE, "flash"))
    args = [x.requires_grad_(trains) for x in qkv(4, 16, 2048, 2048, 128, dtype=torch.bfloat16, device=DEVICE)]
    with torch.set_grad_enabled(trains):
        (site,) = attnfuse.explain(plain, strict=True)(*args).sites
    assert site.measured == (LEAVE, "flash") and all(0 < time < torch.inf for time in site.candidates.values())
