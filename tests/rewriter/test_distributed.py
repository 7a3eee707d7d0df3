"""Processes on the loopback address, against one process in eager. On a GPU they share it. See scenarios.py."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

if not torch.distributed.is_available():
    pytest.skip("needs torch.distributed", allow_module_level=True)

from tests.rewriter.scenarios import BY_RANKS, NOT_FOR_A_GPU, REPEATS, groups

ROOT = Path(__file__).parents[2]
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
OF_THE_RANKS = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
ENVIRONMENT = OF_THE_RANKS | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}


def run(group, names, folder):
    """What went wrong on each rank, in the scenarios that it finished. When one rank gives up, all are stopped."""
    folder.mkdir()
    command, count = [sys.executable, "-m", "tests.rewriter.group", group.backend], str(group.ranks)
    ranks = [
        subprocess.Popen([*command, str(n), count, folder, *names], env=OF_THE_RANKS, cwd=ROOT)
        for n in range(group.ranks)
    ]
    try:
        end = time.monotonic() + 900
        while None in (codes := [process.poll() for process in ranks]) and not any(codes) and time.monotonic() < end:
            time.sleep(0.1)
    finally:
        for process in ranks:
            process.kill()
            process.wait()
    paths = [folder / f"{rank}.json" for rank in range(group.ranks)]
    return [json.loads(path.read_text()) if path.exists() else {} for path in paths], codes


@pytest.mark.parametrize("group", list(groups()))
def test_ranks_give_what_one_process_gives(tmp_path, group):
    """One test for many scenarios, as ranks are slow to start. After one that ends them, new ranks do the rest."""
    failures, names = [], group.names
    for attempt in range(3):
        found, codes = run(group, names, tmp_path / str(attempt))
        for rank, errors in enumerate(found):
            failures += [f"{name}, on rank {rank}:\n{error}" for name, error in errors.items() if error]
        done = min(map(len, found))
        if codes != [0] * group.ranks:
            failures.append(f"The ranks ended with {codes}, before all had finished {names[done:]}")
        reported = done and any(errors[names[done - 1]] for errors in found)  # or else the next one ended them
        if not (names := names[done + (not reported) :]):
            break
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


def test_every_name_that_is_set_apart_is_a_scenario():
    assert {name for scenarios in BY_RANKS.values() for name in scenarios} >= REPEATS | NOT_FOR_A_GPU


@pytest.mark.parametrize("parallel", ["sequence", pytest.param("tensor", marks=pytest.mark.repeat)])
def test_the_example_trains_under_torchrun(parallel):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    example = ["examples/train_distributed.py", f"--parallel={parallel}", "--steps=5", "--then=aot_eager"]
    done = subprocess.run(torchrun + example, env=ENVIRONMENT, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    losses = [float(line.split()[-1]) for line in done.stdout.splitlines() if line.startswith("step")]
    assert len(losses) == 5 and losses[-1] < losses[0]


def test_importing_attnfuse_leaves_dtensor_unloaded():
    check = "import sys, torch._dynamo; known = set(sys.modules); import attnfuse; new = set(sys.modules) - known; "
    check += "assert not [name for name in new if name.startswith('torch.distributed.tensor')]"
    subprocess.run([sys.executable, "-c", check], env=ENVIRONMENT, check=True)
