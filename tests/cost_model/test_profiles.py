"""Profile files: their format, where they are found, and what they change."""

import json
import math
import os
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import attnfuse
from attnfuse.cost_model import ours, profiles, stored
from attnfuse.cost_model.devices import ON_THE_GPU, Calibration, Device, Timing
from attnfuse.cost_model.families import sm90
from attnfuse.cost_model.problem import Problem
from attnfuse.ir.plan import Pins
from attnfuse.tools.cli import main
from tests.support import causal, qkv

H100 = profiles.target("h100")
FACTS = H100.calibration.facts
VERSION_1 = Path(__file__).with_name("profile-1.json")  # as the first release wrote it; never to be edited
GOOD = json.loads(VERSION_1.read_text())


def square(length, items=32):
    return Problem(items, 1, length, length, 128, 128, 2, 1 - length, length - 1)


def flash(problem, device):
    return ours.price("flash", problem, device, replace(ON_THE_GPU, family="portable")).cost.time


def write(path, facts=FACTS, slower=lambda length: 1.0):
    """A profile in which `flash` takes this many times what its formula says."""
    lengths = (round(128 * 1.2**step) for step in range(24))
    timings = [Timing(square(n), 0, slower(n) * flash(square(n), Device.of(facts))) for n in lengths]
    path.write_text(stored.dumps(Calibration(facts, {"flash": timings}), {}))
    return path


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """The profile that the backend takes for a GPU of these properties."""
    monkeypatch.setenv("ATTNFUSE_PROFILES", str(tmp_path))

    def find(name=FACTS.name, major=9, count=132):
        memory = {"memory_clock_rate": 2619000, "memory_bus_width": 5120, "shared_memory_per_block_optin": 232448}
        known = SimpleNamespace(name=name, major=major, minor=0, multi_processor_count=count, L2_cache_size=9, **memory)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: known)
        monkeypatch.setattr(profiles, "in_use", {})
        return profiles.of(torch.device("cuda"))

    return find


def test_the_first_version_opens_whole_and_is_written_back_the_same():
    found = stored.read(VERSION_1)
    assert found.facts._asdict() == GOOD["gpu"]
    assert found.timings["flash"][0] == Timing(Problem(8, 4, 96, 200, 192, 128, 2, -95, 104, second=64), 0, 21.5)
    again = stored.parse(stored.dumps(found, GOOD["software"]).encode())
    assert (again.facts, again.timings) == (found.facts, found.timings)


def test_ragged_and_paged_timings_are_stored_and_correct_only_their_like():
    even = Problem(8, 4, 512, 512, 128, 128, 2, -511, 0, bias=2)
    ragged = [replace(even, items=8 * n, varlen=True, fill=0.55, singles=0.25) for n in range(1, 10)]
    facts = stored.read(VERSION_1).facts
    bare, pins = Device.of(facts), Pins(family="portable")
    timings = [Timing(x, 0, round(2 * ours.price("flash", x, bare, pins).cost.time, 1)) for x in ragged]
    read = stored.parse(stored.dumps(Calibration(facts, {"flash": timings}), {}).encode())
    assert read.timings == {"flash": timings}
    for sizes, factor in ((ragged[3], 2), (even, 1)):
        ratio = [ours.price("flash", sizes, device, pins).cost.time for device in (Device.of(facts, read), bare)]
        assert ratio[0] / ratio[1] == pytest.approx(factor, 0.02)


@pytest.mark.parametrize("name", ["h100", "h200"])
def test_shipped_profiles_are_measured(name):
    device = profiles.target(name)
    assert name.upper() in device.name and not device.estimated
    families = "flash", "split_kv", "backward", "pytorch cudnn", "pytorch cudnn training"
    assert all(len(device.calibration.timings[family]) > 100 for family in families)
    gluon = (device.calibration.lender or device.calibration).timings
    assert all(len(gluon[f"gluon {family}"]) > 50 for family in families[:3])


def test_prices_follow_the_timings_between_and_beyond_them(tmp_path):
    def slower(length):
        return 3 - 2 * math.exp(-length / 1000)

    device = profiles.target(write(tmp_path / "gpu.json", slower=slower))
    for length in (300, 2000, 5000, 40_000):
        ratio = flash(square(length), device) / flash(square(length), Device.of(FACTS))
        assert ratio == pytest.approx(slower(length), rel=0.1)


def test_a_profile_with_no_timings_of_the_gluon_kernels_borrows_the_h100s(tmp_path):
    older = profiles.target(write(tmp_path / "gpu.json", slower=lambda _: 3.0))
    for length in (300, 4000):
        own, shipped, bare = (
            ours.price("flash", square(length), device, replace(ON_THE_GPU, family="sm90")).cost.time
            for device in (older, H100, Device.of(FACTS))
        )
        assert own == shipped != bare


@pytest.mark.parametrize("major", [9, 10])
def test_gluon_needs_sm_90(gpu, major):
    assert sm90.runs_on(gpu(major=major)) == sm90.runs_on(gpu("another", major)) == (major == 9)


def test_a_profile_as_target_changes_the_choice(tmp_path):
    args = qkv(1, 32, 256, 256, 128, dtype=torch.bfloat16)
    for factor, fused in ((0.3, True), (5, False)):
        path = write(tmp_path / "gpu.json", slower=lambda _, factor=factor: factor)
        (site,) = attnfuse.explain(causal, target=path, **{"triton.cudagraphs": True})(*args).sites
        assert (site.kernel == "flash") == fused


def test_a_calibration_comes_before_a_shipped_profile(gpu):
    assert gpu().calibration is H100.calibration and not gpu().estimated
    write(profiles.path_for(FACTS.name), FACTS._replace(bandwidth=2.5))
    assert gpu().bandwidth == 2.5 and not gpu().estimated


@pytest.mark.parametrize("properties", [{"count": 60}, {"name": "NVIDIA H100 PCIe"}, {"name": "New", "major": 12}])
def test_other_gpus_are_estimated_and_need_a_clear_win(gpu, properties):
    assert gpu(**properties).estimated and gpu(**properties).margin >= 1.2 > H100.margin


def test_a_profile_of_another_gpu_is_ignored(gpu):
    write(profiles.path_for(FACTS.name), FACTS._replace(multiprocessors=60))
    with pytest.warns(UserWarning, match="60 multiprocessors"):
        assert gpu().calibration is H100.calibration


def changed(**parts):
    return json.dumps(GOOD | parts).encode()


def row(**values):
    first = dict(zip(GOOD["columns"], GOOD["timings"]["flash"][0], strict=True))
    return changed(timings={"flash": [list((first | values).values())]})


BAD = {
    "it is empty": b"",
    "truncated": VERSION_1.read_bytes()[:-40],
    "not JSON": b"\x89PNG\r\n" + bytes(range(256)),
    "it is not JSON": b"[" * 100_000,
    "not an attnfuse profile": b'{"traceEvents": []}',
    "larger than": b" " * (9 << 20),
    "its version is 3": changed(version=3, gpu=None),
    "version must be": changed(version="1"),
    "gpu is missing": changed(gpu=[]),
    "gpu.bandwidth": changed(gpu=GOOD["gpu"] | {"bandwidth": math.nan}),
    "gpu.multiprocessors": changed(gpu=GOOD["gpu"] | {"multiprocessors": 0}),
    "gpu.name": changed(gpu=GOOD["gpu"] | {"name": "a\x1b[2J"}),
    "columns must be": changed(columns=[["items"]]),
    "a timing must be": changed(timings={"flash": [[1, 2]]}),
    "us must be": row(us=-1),
    "keys must be": row(keys=True),
    "no attention has": row(itemsize=3),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_profile_gets_one_line_and_breaks_no_compile(gpu, capsys, cause):
    path = profiles.path_for(FACTS.name)
    path.write_bytes(BAD[cause])
    with pytest.warns(UserWarning, match=cause):
        assert gpu().calibration is H100.calibration
    for command in (["explain"], ["trace", os.devnull]):
        assert main([*command, "--target", str(path)]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert cause in line and str(path) in line


def test_odd_but_valid_timings_still_give_a_price(tmp_path):
    path, rows = tmp_path / "gpu.json", [{"us": 1e9}, {"us": 0.01}, {"low": 5000, "high": 6000}, {"channels": 1024}]
    odd = [json.loads(row(**values))["timings"]["flash"][0] for values in rows] * 4
    path.write_bytes(changed(timings=dict.fromkeys(("flash", "backward", "pytorch cudnn", "of a later release"), odd)))
    with torch.enable_grad():
        args = [x.requires_grad_() for x in qkv(dtype=torch.bfloat16)]
        (site,) = attnfuse.explain(causal, target=path, strict=True)(*args).sites
    assert len(site.candidates) == 3 and all(0 < time < math.inf for time in site.candidates.values())


def test_the_compile_cache_keys_on_the_profile(gpu):
    from torch._inductor import config
    from torch._inductor.codecache import compiled_fx_graph_hash

    from attnfuse.rewriter import inductor

    def key():
        gpu()
        with config.patch(joint_custom_pre_pass=inductor._Chain(None, True)):
            return compiled_fx_graph_hash(torch.fx.symbolic_trace(lambda x: x), [], {}, [])[0]

    shipped = key()
    assert key() == shipped
    write(profiles.path_for(FACTS.name))
    assert key() != shipped


@pytest.mark.parametrize("command", [["explain"], ["trace", "trace.json"]])
def test_a_report_does_not_replace_its_target(command, tmp_path, capsys):
    path = str(write(tmp_path / "gpu.json"))
    assert main([*command, "--target", path, "-o", path]) == 2
    assert "it is the input" in capsys.readouterr().err
