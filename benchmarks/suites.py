"""The tables of the benchmark page."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from benchmarks import calls, fast_code, fp8, host, kernels, layouts, mla, models, runs, shapes, sharded, sparse
from benchmarks.timing import Measure


class Suite(NamedTuple):
    prepare: Callable[[str], Measure]  # compiles and checks one row, and gives what times it
    rows: Iterable[str]
    ours: str  # the two columns of the speed-up
    peer: str | None
    gigabytes: float = 2.5  # that a row holds while the others compile


SUITES = {
    "dense": Suite(kernels.dense, kernels.DENSE, "triton", "cuDNN"),
    "shapes": Suite(lambda name: shapes.beside_sdpa(shapes.FORWARD[name], False), shapes.FORWARD, "triton", "SDPA"),
    "shapes-backward": Suite(
        lambda name: shapes.beside_sdpa(shapes.BACKWARD[name], True, True), shapes.BACKWARD, "triton", "SDPA", 4
    ),
    "wide": Suite(
        lambda name: shapes.beside_sdpa(shapes.WIDE[name], "backward" in name), shapes.WIDE, "triton", "SDPA"
    ),
    "biases": Suite(shapes.biased, shapes.BIASES, "triton", "SDPA", 4),
    "sam": Suite(shapes.sam, shapes.SAM, "auto", "Inductor"),
    "paged": Suite(shapes.paged, shapes.PAGES, "paged", "dense"),
    "masks": Suite(kernels.masks, kernels.MASKS, "triton", "Flex"),
    "triangle": Suite(kernels.triangle, ["384 x 4 x 384 x 32"], "auto", "eager"),
    "decode": Suite(kernels.decode, kernels.DECODE, "triton", "cuDNN"),
    "packed": Suite(layouts.packed, ["gpt2", "vit"], "packed_qkv", "flash"),
    "ragged": Suite(layouts.ragged, layouts.RAGGED_ROWS, "attnfuse", "FA2"),
    "splits": Suite(layouts.splits, layouts.PHASES, "chosen", "best"),
    "mla-decode": Suite(mla.decode, mla.DECODE, "attnfuse", "by hand"),
    "mla-prefill": Suite(mla.prefill, ["forward", "backward"], "mla", "cuDNN"),
    "fp8": Suite(fp8.in_e4m3, fp8.SHAPES, "attnfuse", "cuDNN"),
    "fp8-quantised": Suite(fp8.quantised, [*fp8.SHAPES, *fp8.MASKED], "fp8", "bf16"),
    "fp8-decode": Suite(fp8.decode, fp8.DECODE, "fp8", "bf16", 5),
    "sparse": Suite(sparse.kernel, ["forward", "backward"], "attnfuse", None, 20),
    "sparse-layer": Suite(sparse.layer, sparse.LAYER, "attnfuse", "Inductor", 45),
    "sparse-long": Suite(sparse.long_layer, sparse.LONG, "attnfuse", None, 45),
    "sharded": Suite(sharded.step, sharded.ROWS, "sharded", "one GPU", 25),
    "host": Suite(host.host, host.ROWS, "attnfuse", "SDPA"),
    "training": Suite(models.training, models.TRAINING, "attnfuse", "Inductor", 5),
    "dense-backward": Suite(kernels.dense_backward, kernels.DENSE, "triton", "cuDNN"),
    "masks-training": Suite(
        kernels.masks_training, [*kernels.MASKS, "causal and left padding, added"], "triton", "Flex"
    ),
    "small-sites": Suite(models.small_sites, models.SMALL_SITES, "attnfuse", "Inductor"),
    "models": Suite(models.models, models.MODELS, "attnfuse", "Inductor", 6),
    "patched": Suite(models.patched, models.PATCHED, "patched", "eager", 8),
    "generate": Suite(lambda name: runs.generate(runs.GENERATE[name]), runs.GENERATE, "attnfuse", "sdpa", 12),
    "train": Suite(lambda name: runs.train(runs.TRAIN[name]), runs.TRAIN, "attnfuse", "sdpa", 22),
    "switches": Suite(lambda name: runs.SWITCHES[name](), runs.SWITCHES, "attnfuse", "sdpa", 40),
    "calls": Suite(calls.call, calls.ROWS, "attnfuse", "SDPA", 5),
    "fast-code": Suite(fast_code.fast_code, fast_code.ROWS, "attnfuse", "Inductor", 4),
    "long-context": Suite(models.long_context, models.LONG, "attnfuse", None, 6),
    "cold-compile": Suite(lambda name: partial(models.cold_compile, name), ["sdpa", "eager"], "attnfuse", "Inductor"),
}
