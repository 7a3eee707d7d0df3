"""What the benchmarks do without a GPU."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn.attention import flex_attention
from torch.utils._pytree import tree_leaves

import attnfuse
from attnfuse.cost_model import exchange, profiles, stored
from attnfuse.testing import assert_fused
from attnfuse.tools.calibration import pool
from benchmarks import cases, cpu, fast_code, page, retime, runs, sharded, sweep, workers
from benchmarks.suites import SUITES
from tests.support import Spy


def test_every_suite_has_its_table_on_the_page(monkeypatch, tmp_path):
    monkeypatch.setattr(page, "machine", lambda: "No GPU.")
    monkeypatch.setattr(page, "_chart", lambda *_: None)
    page.write({name: {f"row of {name}": {s.ours: 2.0, s.peer or "-": 3.0}} for name, s in SUITES.items()}, tmp_path)
    text = (tmp_path / page.PAGE.name).read_text()
    for name, suite in SUITES.items():
        assert f"| row of {name} | 2.0 | 3.0 |" + " 1.50x |" * bool(suite.peer) in text


def test_rows_that_compile_together_fit_in_memory():
    rows = [(name, row) for name, suite in SUITES.items() for row in suite.rows]
    waves = workers._waves(rows, 20)
    assert [row for wave in waves for row in wave] == rows
    assert all(len(wave) <= 20 and sum(SUITES[name].gigabytes for name, _ in wave) <= 50 for wave in waves)


def test_retiming_replaces_only_the_families_that_it_was_asked_for(monkeypatch, tmp_path):
    old = stored.read(profiles.MEASURED["h200"])
    timing = old.timings["flash"][0]._replace(time=7.0)

    def events(work, *_):
        for job in work.batches[0]:
            yield from (pool.Event("warmed", job), pool.Event("measured", job, (job.runner, timing)))

    monkeypatch.setattr(pool, "run", events)
    monkeypatch.setattr(pool, "processes", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: old.facts.name)
    assert retime.main(["summary", "--out", str(tmp_path)]) == 0
    new = stored.read(tmp_path / "h200.json")
    assert new.facts == old.facts and set(new.timings["summary"]) == {timing}
    assert new.timings == {**old.timings, "summary": new.timings["summary"]}

    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "another")
    with pytest.raises(SystemExit):
        retime.main(["summary", "--out", str(tmp_path)])


@pytest.mark.parametrize("kind", [kind for kind in cases.ORDINARY if kind != "ragged"])
def test_a_call_of_the_sweep_is_attention(kind):
    for seed in range(2):
        (case,) = cases.draw(seed, 1, [kind])
        case = replace(case, batch=2, queries=min(case.queries, 32), keys=32, dtype="float32", dropout=0.0)
        with torch.enable_grad():
            assert_fused(case.function(), *(args := case.inputs("cpu")), kernel="reference", then="eager")
            assert case.step(case.function(), args)().numel() == args[0].numel()
            if sweep.has_an_sdpa(case):
                sweep.warm(case, partial(sweep.uncompiled, device="cpu"))


def test_the_command_counts_the_calls_of_a_generated_trace():
    assert min(cpu.trace(37)) > 0


def test_the_sweeps_table():
    case, times = cases.draw(0, 1, ["cross"])[0], {"auto": 10.0, "unchanged": 20.0, "sdpa": 8.0}
    assert "| all | 1 | 2.00x | 2.00x | 0 | 25.0% | 2.00x" in sweep.table([sweep.Result(case, times, times)])


@pytest.mark.parametrize(("run", "door"), [(runs.generate, "interface"), (runs.train, "patch")])
def test_a_whole_run_is_checked_and_timed(monkeypatch, run, door):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(runs, "_NEW_TOKENS", 2)
    config = runs.LLAMA_1B | {"hidden_size": 256, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 128}
    assert {"attnfuse", "sdpa"} < run(runs.Job(door, 2, 16, True), config, "cpu")().keys()


def test_continuous_batching_and_a_tower_are_checked_and_timed(monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(runs, "_NEW_TOKENS", 2)
    monkeypatch.setattr(runs, "_BATCHING", {"num_blocks": 8, "max_batch_tokens": 64})
    config = runs.LLAMA_1B | {"hidden_size": 256, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 128}
    tower = runs.QWEN_TOWER | {"depth": 1, "hidden_size": 128, "intermediate_size": 8, "out_hidden_size": 8}
    assert runs.generate_batch(2, 40, config, "cpu")().keys() == runs.tower(56, tower, "cpu")().keys()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", fast_code.CALLS[:3])
def test_a_call_of_flex_is_a_site(name):
    assert_fused(fast_code.function(name, 256, 2, "cpu"), *torch.randn(3, 256, 2, 16), kernel="reference", then="eager")


def test_the_llama_block_is_the_same_through_flex_and_by_hand(monkeypatch):
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    steps = fast_code.llama(128, 4, 16, "cpu", torch.float32)
    fused = partial(torch.compile, backend=attnfuse.backend(kernel="reference", then="eager", strict=True))
    torch.testing.assert_close(steps["attnfuse"](fused)(), steps["by hand"](lambda fn: fn)(), rtol=1e-3, atol=1e-3)


@pytest.fixture
def all_to_all(monkeypatch):
    """On a CPU DTensor would gather in its place."""
    from torch.distributed.tensor import placement_types

    def exchange(x, gathered, cut, mesh, dim):
        return torch.ops._dtensor.shard_dim_alltoall(x, gathered, cut, mesh.get_group(dim).group_name)

    monkeypatch.setattr(placement_types, "shard_dim_alltoall", exchange)


@pytest.mark.parametrize("name", [sharded.BY_NUMBER, pytest.param(sharded.BY_START, marks=pytest.mark.repeat)])
def test_a_rank_of_eight_is_checked_and_timed(monkeypatch, all_to_all, name):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(exchange, "_RATE", 1e-3)  # as at full size, it is the balance of the work that counts
    backend = attnfuse.backend(kernel="reference", then="aot_eager", strict=True)
    assert {"sharded", "one GPU"} < sharded.step(name, (5, 7, 12), 4, "cpu", torch.float32, backend)().keys()


@pytest.mark.parametrize("name", [sharded.BY_NUMBER, pytest.param(sharded.BY_START, marks=pytest.mark.repeat)])
def test_a_million_tokens_leave_nothing_large_in_the_graph(monkeypatch, name):
    """No tensor is larger than the rank's part of q, so each can be indexed in 32 bits. The graph does not run."""
    from torch.distributed.tensor import DTensor, Shard
    from torch.distributed.tensor.experimental import implicit_replication

    h100 = profiles.target("h100")
    monkeypatch.setattr(profiles, "of", lambda _: h100)
    spy, tokens = Spy(lambda module, inputs: lambda *args: args[:1]), sum(sharded.LENGTHS)
    compiled = torch.compile(partial(sharded.attend, name), backend=attnfuse.backend(then=spy), fullgraph=True)
    with ExitStack() as stack, torch.enable_grad(), implicit_replication():
        mesh, documents = sharded.fake_mesh("cpu", stack), torch.empty(sharded.RANKS * tokens, dtype=torch.long)
        parts = [torch.empty(1, tokens, heads, 128, dtype=torch.bfloat16) for heads in (32, 8, 8)]
        compiled(*(DTensor.from_local(x, mesh, [Shard(1)]).requires_grad_() for x in parts), documents)
    (site,) = spy.nodes("attnfuse.flash.train")
    assert site.args[0][0].meta["example_value"].shape == (1, 4, 1 << 20, 128)
    assert bool(spy.nodes("attnfuse.summary")) == (name == sharded.BY_NUMBER)  # which finds the spans of the documents
    values = tree_leaves([node.meta.get("example_value") for node in spy.graphs[0].graph.nodes])
    assert max(getattr(x, "_local_tensor", x).numel() for x in values if torch.is_tensor(x)) == parts[0].numel()
