"""Two and four gloo processes on the loopback address, against one process in eager. The scenarios are in ranks.py."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

if not torch.distributed.is_available():
    pytest.skip("needs torch.distributed", allow_module_level=True)

from tests.rewriter.ranks import OF_FOUR, SCENARIOS

ROOT = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(ROOT),
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
}


@pytest.mark.parametrize(("count", "scenarios"), [(2, SCENARIOS), (4, OF_FOUR)], ids=["two", "four"])
def test_ranks_give_what_one_process_gives(tmp_path, count, scenarios):
    """One test for all scenarios, so that parallel workers do not each start the ranks."""
    command = [sys.executable, "-m", "tests.rewriter.ranks"]
    ranks = [
        subprocess.Popen([*command, str(n), str(count), tmp_path], env=ENVIRONMENT, cwd=ROOT) for n in range(count)
    ]
    try:
        codes = [process.wait(900) for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    for rank in range(count):
        errors = json.loads((tmp_path / f"{rank}.json").read_text())
        if failed := [f"{name}, on rank {rank}:\n{error}" for name, error in errors.items() if error]:
            pytest.fail("\n".join(failed), pytrace=False)
        assert list(errors) == list(scenarios)
    assert codes == [0] * count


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
