"""`attnfuse calibrate`. Only its clock needs a GPU."""

import math
import os
import signal
import time
from dataclasses import replace
from itertools import chain

import pytest
import torch

from attnfuse.cost_model import profiles, stored
from attnfuse.cost_model.devices import Calibration, Timing
from attnfuse.cost_model.families import sm90
from attnfuse.tools.calibration import command, pool, probes, runners
from attnfuse.tools.cli import main
from tests.support import DEVICE, GPU

JOBS = list(chain.from_iterable(probes.batches()))
H100 = profiles.target("h100").calibration


def small(job):
    probe, queries = job.probe, min(job.probe.queries, 6)
    sizes = {"batch": 1, "heads": 1, "group": min(probe.group, 2), "queries": queries, "window": min(probe.window, 3)}
    return job._replace(probe=replace(probe, **sizes, keys=queries if probe.keys == probe.queries else 20))


def test_every_kind_of_job_runs_and_can_be_stored(monkeypatch, tmp_path):
    monkeypatch.setitem(runners._DTYPES, 2, torch.float16)
    monkeypatch.setattr(runners, "OPERAND", 1 << 20)
    monkeypatch.setattr(runners, "_noise", runners._noise.__wrapped__)
    monkeypatch.setattr(runners, "_compiled_by_hand", lambda: runners._by_hand)
    kinds = {(j.runner, j.training, j.probe.program or j.probe.keep or j.probe.rope): j for j in JOBS}
    timings = {}
    simulated = replace(profiles.interpreted(), portable_only=False)
    monkeypatch.setattr(profiles, "interpreted", lambda: simulated)
    device = profiles.for_kernels(torch.device(DEVICE))
    for job in (job for job in kinds.values() if GPU or job.runner != "sdpa without cudnn"):
        with torch.enable_grad():
            found = runners.build(small(job), torch.device(DEVICE))
            if found is None and job.runner.startswith("gluon"):  # not every head and GPU has such a kernel
                continue
            found.run()
        timings.setdefault(found.family, []).append(Timing(found.problem, found.mask, 1.0))
    assert {"flash", "split_kv", "backward", "summary", "pytorch written out training"} < timings.keys()
    assert ({"gluon flash", "gluon split_kv", "gluon backward"} < timings.keys()) == sm90.runs_on(device)
    (tmp_path / "gpu.json").write_text(stored.dumps(Calibration(H100.facts, timings), {}))
    assert stored.read(tmp_path / "gpu.json").timings == timings


def test_a_job_that_fails_costs_no_other():
    events = list(pool.run(pool.Work([[4, -1], [9]], math.sqrt, math.sqrt), 1))
    assert [event[1:] for event in events if event.kind == "measured"] == [(4, 2.0), (9, 3.0)]
    assert [event.job for event in events if event.kind == "failed"] == [-1]


def test_a_start_does_not_wait_and_a_process_is_deaf_to_ctrl_c_from_it_on(monkeypatch):
    waits, launch = [], pool._launch

    def interrupted(process):
        start = time.time()
        launch(process)
        waits.append(time.time() - start)
        os.kill(process.pid, signal.SIGINT)

    monkeypatch.setattr(pool, "_launch", interrupted)
    start = time.time()
    events = list(pool.run(pool.Work([[bytes(1 << 18)]], len, len), 1))
    assert [event.kind for event in events] == ["warmed", "measured"]
    assert waits[0] < (time.time() - start) / 4


@pytest.fixture
def calibrate(monkeypatch, tmp_path):
    """Runs the command, with these timings in place of the GPU's."""
    monkeypatch.setenv("ATTNFUSE_PROFILES", str(tmp_path / "new"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(profiles, "estimate", lambda _: H100.facts)
    monkeypatch.setattr(command, "_measured", lambda facts: facts._replace(bandwidth=2.0))
    monkeypatch.setattr(pool, "processes", lambda: 1)

    def run(count, *flags, then=lambda: None):
        def events(work, jobs, deadlines):
            assert time.time() < deadlines[0] < deadlines[1] < time.time() + 285
            results = [(family, timing) for family in ("flash", "split_kv") for timing in H100.timings[family][:count]]
            yield from (pool.Event("warmed", None) for _ in results)
            yield pool.Event("failed", None, "RuntimeError: no kernel")
            yield from (pool.Event("measured", None, result) for result in results)
            then()

        monkeypatch.setattr(pool, "run", events)
        return main(["calibrate", *flags])

    return run


def test_the_profile_is_written_where_the_backend_finds_it(calibrate, capsys):
    assert calibrate(12) == 0
    found, (out, err) = profiles.timed(H100.facts.name, 132), capsys.readouterr()
    assert found.bandwidth == 2.0 and found.calibration.timings["flash"] == H100.timings["flash"][:12]
    assert "1 failed with RuntimeError" in out and f"[{'#' * 30}] 100%" in err


def test_a_failed_or_interrupted_run_leaves_the_old_profile(calibrate, capsys):
    def interrupt():
        raise KeyboardInterrupt

    calibrate(12)
    path = profiles.path_for(H100.facts.name)
    before = path.read_bytes()
    assert (calibrate(2), calibrate(20, then=interrupt)) == (2, 130)
    assert "too few problems" in capsys.readouterr().err
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_no_profile_is_written_that_the_backend_would_refuse(calibrate, monkeypatch, capsys):
    monkeypatch.setattr(command, "_measured", lambda facts: facts._replace(bandwidth=-0.4))  # as on a busy GPU
    assert calibrate(12, then=pytest.fail) == 2
    assert "gpu.bandwidth" in capsys.readouterr().err and not profiles.path_for(H100.facts.name).exists()


def test_it_fails_before_the_slow_work(calibrate, monkeypatch, tmp_path, capsys):
    assert calibrate(12, "-o", str(tmp_path), then=pytest.fail) == 2
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert calibrate(12, then=pytest.fail) == 2
    assert [line.split(", ")[0][-11:] for line in capsys.readouterr().err.splitlines()] == [
        "is a folder",
        "needs a GPU",
    ]
