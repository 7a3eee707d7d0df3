"""Small profiler traces, written or recorded."""

import json

import torch

H100 = {"id": 0, "name": "NVIDIA H100 80GB HBM3", "numSms": 132}
FLASH = "aten::_scaled_dot_product_flash_attention"


def span(category, name, start, length, thread=1, process=1, **args):
    where = {"pid": process, "tid": thread, "ts": start, "dur": length}
    return {"ph": "X", "cat": category, "name": name, **where, "args": args}


def operator(name, *arguments, start=0, length=10, dtype="c10::BFloat16", **where):
    """A list among the `arguments` is a tensor's shape."""
    slots = [
        (x, dtype, "") if isinstance(x, list) else ([], "", "") if x is None else ([], "Scalar", str(x))
        for x in arguments
    ]
    args = dict(zip(("Input Dims", "Input type", "Concrete Inputs"), zip(*slots, strict=True), strict=True))
    return span("cpu_op", name, start, length, **where, **args)


def flash(q=(2, 4, 128, 64), k=None, causal=False, **where):
    return operator(FLASH, list(q), list(k or q), list(k or q), "0.", causal, False, None, **where)


def launch(correlation, start, *times, category="cuda_runtime", **where):
    """A launch, after the kernels that it starts. They run long after the call has returned."""
    kernels = [span("kernel", "kernel", 9000, time, 7, 0, correlation=correlation, device=0) for time in times]
    return [*kernels, span(category, "cudaLaunchKernel", start, 0.5, **where, correlation=correlation)]


def text(events, **header):
    return json.dumps({"schemaVersion": 1, "traceEvents": events, "deviceProperties": [H100], **header})


def record(path, run):
    with torch.profiler.profile(record_shapes=True) as profiler:
        run()
    profiler.export_chrome_trace(str(path))
    return path
