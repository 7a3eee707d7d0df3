import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile(capability):
    command = [sys.executable, "-m", "tests.kernels.offline", str(capability)]
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    rows = list(map(json.loads, done.stdout.splitlines()))
    names = {"flash", "split_kv", "merge", "summary", "repair", "summary_by_keys", "delta"}
    names |= {"backward_dkv", "backward_dq", "backward_captured", "append"}
    assert {row["kernel"] for row in rows} == {f"attnfuse_{name}" for name in names}
    main = [row for row in rows if row["kernel"] in ("attnfuse_flash", "attnfuse_split_kv")]
    assert len(main) == (32 if capability == 90 else 25)
    for row in (row for row in main if row["case"].startswith(("paged", "contiguous"))):
        aligned = int(row["case"].split()[1]) % 8 == 0
        assert (row["wide"] > 0, row["narrow"] == 0) == (aligned, aligned), row
    assert [row["narrow"] for row in main if row["case"] == "unaligned bias"] == [0]
    assert all(row["mma"] for row in main)
    assert any(row["tma"] for row in main) == (capability == 90)
    assert [
        row for row in main if "bfloat16" in row["case"] and "table" not in row["case"] and row["stack"] > 256
    ] == []
