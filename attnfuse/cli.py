"""The `attnfuse` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import torch

from attnfuse import reports
from attnfuse.compare import compare
from attnfuse.models import ModelError, load
from attnfuse.rewriter.options import KERNELS, OptionError

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="attnfuse", description="Finds attention in PyTorch models and runs it in fused kernels.")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "run a model eagerly, under Inductor and under attnfuse; show the sites, values, time and memory"
    command = commands.add_parser("compare", help=summary, description=summary)
    command.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a Hugging Face name or folder, or module:factory, a function that returns (model, inputs); "
        "the default is a built-in decoder",
    )
    command.add_argument("--batch", type=_positive, default=2, help="sequences in the batch (default: 2)")
    command.add_argument("--tokens", type=_positive, help="length of a sequence (default: suits the device)")
    command.add_argument("--dtype", choices=_DTYPES, help="default: bf16 on a GPU, fp32 on a CPU")
    command.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")
    command.add_argument("--kernel", choices=KERNELS, default="auto", help="the kernel option (default: auto)")
    summary = "show where the attention time of a PyTorch profiler trace goes"
    command = commands.add_parser("trace", help=summary, description=summary)
    command.add_argument("file", type=Path, metavar="FILE", help="a .json or .json.gz trace, recorded with shapes")
    command.add_argument("--target", help="the GPU to price for (default: the one in the trace)")
    command.add_argument(
        "--models", type=Path, action="append", default=[], metavar="FILE", help="a Python file of performance models"
    )
    return parser


def _trace(args: argparse.Namespace) -> int:
    from attnfuse import traces

    try:
        print(reports.text(traces.table(args.file, args.target, args.models)))
    except (ValueError, OSError) as error:
        print(f"attnfuse: {error}", file=sys.stderr)
        return 2
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.command == "trace":
        return _trace(args)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler that measures a CPU's memory is talkative
    has_gpu = torch.cuda.is_available()
    if args.device == "cuda" and not has_gpu:
        parser.error("--device cuda: PyTorch sees no GPU")
    device = torch.device(args.device or ("cuda" if has_gpu else "cpu"))
    try:
        workload = load(args.model, args.batch, args.tokens, device, _DTYPES.get(args.dtype))
        if device.type == "cuda":
            print(f"{args.model or 'The built-in decoder'} on {torch.cuda.get_device_name()}", flush=True)
        else:
            why = "On the CPU" if has_gpu else "No GPU was found"
            print(
                f"{why}, so this is the CPU route: PyTorch's fused SDPA stands in for the Triton kernels.", flush=True
            )
        print(compare(workload, device, {"kernel": args.kernel}))
    except torch._dynamo.exc.BackendCompilerFailed as error:
        if not isinstance(error.inner_exception, OptionError):
            raise
        print(error.inner_exception, file=sys.stderr)
        return 2
    except ModelError as error:
        print(f"attnfuse: {error}", file=sys.stderr)
        return 2
    except torch.OutOfMemoryError:
        print("attnfuse: out of memory; try a smaller --batch or --tokens", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
