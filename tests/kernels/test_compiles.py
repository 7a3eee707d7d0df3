import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


def compiled(module, *args):
    command = [sys.executable, "-W", "error:attnfuse:UserWarning", "-m", f"tests.kernels.{module}", *map(str, args)]
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "TRITON_DISABLE_LINE_INFO": "1"}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return list(map(json.loads, done.stdout.splitlines()))


def test_gluon_kernels_compile_and_the_main_ones_do_not_spill():
    rows = compiled("offline_gluon")
    names = {"flash_gluon", "backward_gluon", "latent_gluon", "dq_from_sums", "sum_shares", "edge_bits", "write_bias"}
    assert {row["kernel"] for row in rows} == {f"attnfuse_{name}" for name in names}
    rows = [row for row in rows if row["kernel"].endswith("gluon")]
    assert len(rows) == 17
    # Short of registers, ptxas waits for each product before it starts the next.
    assert [row for row in rows if 3 * row["waits"] > row["products"]] == []
    # The backward for heads of 192 spills where it masks an edge.
    main = [row for row in rows if "main" in row["case"] and not ("192" in row["case"] and "backward" in row["kernel"])]
    # The lazy softmax keeps a tile's logits beside its weights. Triton 3.8 then spills 4 numbers in each consumer.
    lazy = [row for row in main if "flash" in row["kernel"] and row["case"] in ("main 128", "main 192")]
    assert len(main) == 8 and [row for row in main if row["spills"] > 8 * (row in lazy)] == []


def test_kernels_for_8_bits_compile():
    rows = {(row["case"], row["kernel"].removeprefix("attnfuse_")): row for row in compiled("offline_fp8")}
    # sm_80 has no FP8 type. On sm_90, k is copied 8 bytes at a time, straight into the layout of its product.
    for capability, share in (80, 0.1), (90, 2):
        decoding = rows[f"paged {capability}", "split_kv"]
        assert (f"paged {capability}", "append") in rows and decoding["narrow"] < share * decoding["wide"]
    assert ("latent", "split_kv") in rows and ("main e4m3", "quantise_queries") not in rows
    # For heads of 128, a product is four instructions, 32 deep. Each of two consumers has two, and may have a last.
    main = [rows[f"main {case}", "flash_gluon"] for case in ("e4m3", "quantised")]
    assert [(row["products"], row["waits"]) for row in main] == [(24, 6), (16, 4)] and not main[0]["spills"]
    assert rows["pieces", "flash_gluon"]["wgmma"]


def test_kernels_for_sparse_attention_compile():
    rows = {(row["case"], row["kernel"].removeprefix("attnfuse_")): row for row in compiled("offline_sparse")}
    assert [rows[case, "indexer"]["stack"] for case in ("wide", "step", "prompt")] == [0, 0, 0]
    assert rows["prompt", "indexer"]["wgmma"] and not rows["latent", "latent_gluon"]["spills"]
    passes = [rows["latent", f"{name}_picked"] for name in ("scores", "dq", "dkv")]
    assert rows["latent", "backward_picked"]["mma"] and [(row["wgmma"], row["stack"]) for row in passes] == [(1, 0)] * 3


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile(capability):
    rows = compiled("offline", capability)
    names = {"flash", "split_kv", "merge", "summary", "survey", "summary_of_survey", "repair", "append", "check"}
    names |= {"delta", "backward_dkv", "backward_dq", "backward_rare", "sum_shares"}
    if capability == 80:
        names |= {"summary_by_keys", "backward_captured", "empty_moments", "empty_gradients", "stats"}
    assert {row["kernel"] for row in rows} == {f"attnfuse_{name}" for name in names}
    main = [row for row in rows if row["kernel"] in ("attnfuse_flash", "attnfuse_split_kv")]
    assert len(main) == (16 if capability == 90 else 25)
    for row in (row for row in main if row["case"].startswith(("paged", "contiguous"))):
        aligned = int(row["case"].split()[1]) % 8 == 0
        assert (row["wide"] > 0, row["narrow"] == 0) == (aligned, aligned), row
    assert [row["narrow"] for row in main if row["case"] == "unaligned bias"] == [0]
    assert all(row["mma"] for row in main)
    asserting = [row for row in rows if row["asserts"]]
    assert {row["kernel"] for row in asserting} >= {f"attnfuse_{x}" for x in ("split_kv", "append", "check", "delta")}
    assert not any(row["wgmma"] for row in asserting)  # ptxas would wait for each
    assert any(row["tma"] for row in main) == (capability == 90)
    assert [
        row for row in main if "bfloat16" in row["case"] and "table" not in row["case"] and row["stack"] > 256
    ] == []


@pytest.mark.repeat  # test_fitting.py shrinks plans too
def test_wide_heads_fit_the_other_gpus():
    rows = compiled("offline_wide")  # which raises if a call does not fit
    for capability in (80, 86, 89, 100, 120):
        names = {row["kernel"].removeprefix("attnfuse_") for row in rows if row["case"] == capability}
        assert "backward_dkv" in names and names & {"flash", "split_kv"}
