"""Runs a script as a user with no GPU and no network would: in a process of its own, without Triton's interpreter."""

import gc
import multiprocessing
import os
import runpy
import sys
import warnings
from pathlib import Path
from unittest import mock

# Processes are forked from one that has these, since importing them takes longer than most scripts do.
_PRELOADED = ["attnfuse", "torch._inductor.compile_fx", "transformers.models.llama.modeling_llama"]
_SECONDS = 900


def _child(script: Path, folder: Path, inductor: bool) -> None:
    gc.disable()  # the process is short, and each collection would copy the pages that it shares with the server
    os.chdir(folder)
    sys.argv[1:] = []
    with open("output.txt", "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    warnings.filterwarnings("error", "attnfuse", UserWarning)
    if not inductor:
        from torch._dynamo import lookup_backend

        trace = lookup_backend("aot_eager")
        mock.patch("torch._inductor.compile_fx.compile_fx", lambda graph, inputs, **_: trace(graph, inputs)).start()
    runpy.run_path(str(script), run_name="__main__")


def run(script: Path, folder: Path, inductor: bool) -> tuple[int | None, str]:
    """The exit status and the output. Without `inductor`, its graphs are traced and run, but no C++ is compiled."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    process = context.Process(target=_child, args=(script, folder, inductor))
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="", HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1"):
        os.environ.pop("TRITON_INTERPRET", None)
        process.start()
    process.join(_SECONDS)
    status = process.exitcode
    process.kill()
    return status, (folder / "output.txt").read_text()
