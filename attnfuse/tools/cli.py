"""The `attnfuse` command. Each subcommand imports what it needs, since `trace` and `--help` must not load torch."""

import argparse
import math
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

import attnfuse
from attnfuse.cost_model.profiles import MEASURED, TARGETS, path_for
from attnfuse.rewriter.options import KERNELS, OptionError
from attnfuse.tools import files, reports
from attnfuse.tools.errors import ModelError, first_line
from attnfuse.tools.progress import progress

_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


class _BadInput(Exception):
    """An error in what the user gave. Its message is one line."""


class _OutOfMemory(Exception):
    """Stands for `torch.OutOfMemoryError`, which `main` cannot name without importing torch."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {reports.printable(message)}\n")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="attnfuse", description="Finds attention in PyTorch models and runs it in fused kernels.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, run: Callable[[argparse.Namespace], None], summary: str) -> Any:
        added = commands.add_parser(name, help=summary, description=summary)
        added.set_defaults(run=run)
        return added

    def model(to: Any, sources: str) -> None:
        text = f"{sources}, or module:factory, a function that returns (model, inputs); "
        to.add_argument("model", nargs="?", metavar="MODEL", help=text + "the default is a built-in decoder")
        to.add_argument("--batch", type=_positive, metavar="N", help="sequences in the batch (default: 2)")

    def kernel(to: Any) -> None:
        to.add_argument("--kernel", choices=KERNELS, default="auto", help="the kernel option (default: auto)")
        to.add_argument("--precision", choices=("fp8",), help="let sites that need no gradient be quantised")

    def output(to: Any) -> None:
        text = "also write the report to a .json, .csv or .html file; may be repeated"
        to.add_argument("-o", "--output", type=Path, action="append", default=[], metavar="FILE", help=text)

    summary = "run a model eagerly, under Inductor and under attnfuse; show the sites, values, time and memory"
    to = command("compare", _compare, summary)
    model(to, "a Hugging Face name or folder")
    kernel(to)
    to.add_argument("--tokens", type=_positive, metavar="N", help="length of a sequence (default: suits the device)")
    to.add_argument("--dtype", choices=_DTYPES, help="default: bf16 on a GPU, fp32 on a CPU")
    to.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")

    to = command("run", _run, "run a Python program as it is, with attention fused wherever it calls torch.compile")
    kernel(to)
    for name, text in (("include", "touch only"), ("exclude", "leave alone")):
        text += " the modules that match; may be repeated"
        to.add_argument(f"--{name}", action="append", metavar="GLOB", help=text)
    text = "run a module, as python -m does, with all that follows as its arguments"
    to.add_argument("-m", dest="module", nargs=argparse.REMAINDER, metavar="MODULE", help=text)
    to.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT ...", help="a file and its arguments")

    to = command("explain", _explain, "predict what attnfuse does with a model; needs neither a GPU nor the weights")
    model(to, "a Hugging Face name, folder or config.json")
    kernel(to)
    targets = f"the GPU to price for: {', '.join(TARGETS)} or a profile's path"
    to.add_argument("--target", default="h100", help=f"{targets} (default: h100)")
    text = "new tokens of a sequence (default: 1024; 1 with --cache; 4096 for the built-in decoder)"
    to.add_argument("--tokens", type=_positive, metavar="N", help=text)
    phase = to.add_mutually_exclusive_group()
    phase.add_argument("--cache", type=_positive, metavar="N", help="a decode step after N tokens in a static cache")
    phase.add_argument("--train", action="store_true", help="price the forward and the backward, in training mode")
    to.add_argument("--dtype", choices=_DTYPES, help="default: bf16; a factory's model keeps its own")
    to.add_argument("--attention", choices=("sdpa", "eager"), help="transformers' attn_implementation")
    to.add_argument("--cuda-graphs", action="store_true", help="price as under mode='reduce-overhead'")
    output(to)

    to = command("trace", _trace, "show where the attention time of a PyTorch profiler trace goes")
    to.add_argument("file", type=Path, metavar="FILE", help="a .json or .json.gz trace, recorded with shapes")
    to.add_argument("--target", help=f"{targets} (default: the one in the trace)")
    text = "a Python file of performance models; may be repeated"
    to.add_argument("--models", type=Path, action="append", default=[], metavar="FILE", help=text)
    output(to)

    to = command("export", _export, "write a model as MLIR, with its attention as tm_tensor.attention")
    model(to, "a Hugging Face name or folder")
    to.add_argument("--tokens", type=_positive, metavar="N", help="default: 256; 1024 for the built-in decoder")
    to.add_argument("--dtype", choices=_DTYPES, help="default: fp32; a factory's model keeps its own")
    to.add_argument("--dynamic", action="store_true", help="let batch and length, the first two dimensions, vary")
    dialects, text = ("linalg-on-tensors", "torch"), "the dialect (default: %(default)s)"
    to.add_argument("--output-type", choices=dialects, default=dialects[0], help=text)
    text = "default: standard output, with the report on standard error"
    to.add_argument("-o", "--output", type=Path, metavar="FILE", help=text)

    to = command("calibrate", _calibrate, "time the candidates on this GPU, and write its profile for the cost model")
    to.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: where the backend finds it")
    to.add_argument("--seconds", type=_positive, default=270, metavar="N", help="the time limit (default: 270)")
    to.add_argument("--jobs", type=_positive, metavar="N", help="processes (default: what cores and memory allow)")
    return parser


@contextmanager
def _with_torch() -> Iterator[None]:
    """Decorates a subcommand that runs PyTorch. The user's model finds all that `import attnfuse` gives elsewhere."""
    import torch

    attnfuse._import_all()
    try:
        yield
    except torch.OutOfMemoryError:
        raise _OutOfMemory from None


def _dtype(flag: str | None) -> Any:
    import torch

    return flag and getattr(torch, _DTYPES[flag])


@_with_torch()
def _compare(args: argparse.Namespace) -> None:
    import torch

    from attnfuse.tools.compare import compare
    from attnfuse.tools.models import load

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler that measures a CPU's memory is talkative
    has_gpu = torch.cuda.is_available()
    if args.device == "cuda" and not has_gpu:
        raise _BadInput("--device cuda: PyTorch sees no GPU")
    device = torch.device(args.device or ("cuda" if has_gpu else "cpu"))
    workload = load(args.model, args.batch or 2, args.tokens, device, _dtype(args.dtype))
    if device.type == "cuda":
        print(f"{args.model or 'The built-in decoder'} on {torch.cuda.get_device_name()}", flush=True)
    else:
        why = "On the CPU" if has_gpu else "No GPU was found"
        print(f"{why}, so this is the CPU route: PyTorch's fused SDPA stands in for the Triton kernels.", flush=True)
    try:
        print(compare(workload, device, {"kernel": args.kernel, "precision": args.precision}))
    except torch._dynamo.exc.BackendCompilerFailed as error:
        if not isinstance(error.inner_exception, OptionError):
            raise
        raise error.inner_exception from None


def _run(args: argparse.Namespace) -> None:
    from attnfuse.tools.run import run

    if not (args.module or (args.module is None and args.script)):
        raise _BadInput("run needs a script, or -m and a module")
    if not args.module and not os.path.exists(args.script[0]):
        raise _BadInput(f"cannot run {args.script[0]}: there is no such file; for a module, write -m before it")
    options = {name: getattr(args, name) for name in ("kernel", "precision", "include", "exclude")}
    run(["-m", *args.module, *args.script] if args.module else args.script, options)


@_with_torch()
def _explain(args: argparse.Namespace) -> None:
    from attnfuse.tools import dry_run, models

    flags = {field.name: getattr(args, field.name) for field in fields(dry_run.Request)}
    flags["dtype"] = _dtype(args.dtype)
    request = dry_run.Request(**flags)
    _report(lambda: dry_run.table(request), args, [args.model], models.homes(args.model))


def _trace(args: argparse.Namespace) -> None:
    from attnfuse.tools import traces

    calibrated = [path for path in path_for("any").parent.glob("*.json") if files.is_foreign(path)]
    _report(lambda: traces.table(args.file, args.target, args.models), args, [args.file, *args.models, *calibrated], [])


@_with_torch()
def _export(args: argparse.Namespace) -> None:
    import torch

    from attnfuse.mlir import command, lowering
    from attnfuse.tools.models import load

    if args.dynamic and 1 in (args.batch, args.tokens):
        raise _BadInput("--dynamic needs --batch and --tokens of 2 or more, since torch.export fixes a size of 1")
    try:
        lowering.require()
        if args.output:
            files.check(args.output, homes=None if args.model else ())  # an index may name shards anywhere
        with redirect_stdout(sys.stderr):  # whatever the model prints is no part of the MLIR
            workload = load(args.model, args.batch or 2, args.tokens, torch.device("cpu"), _dtype(args.dtype))
            with progress("exporting") if sys.stderr.isatty() else nullcontext():
                text, report = command.run(workload, args.output_type, args.dynamic)
        if args.output:
            files.write(text, args.output)
        else:
            print(text, end="", flush=True)
        print(report, file=sys.stdout if args.output else sys.stderr, flush=True)
    except BrokenPipeError:
        _drop_stdout()
    except (ImportError, OSError) as error:
        raise _BadInput(first_line(error)) from None


@_with_torch()
def _calibrate(args: argparse.Namespace) -> None:
    from attnfuse.tools.calibration.command import CannotCalibrate, calibrate

    try:
        print(calibrate(args.output, args.seconds, args.jobs))
    except (CannotCalibrate, OSError) as error:
        raise _BadInput(first_line(error)) from None


def _report(
    make: Callable[[], reports.Table], args: argparse.Namespace, sources: list[Any], homes: list[Path] | None
) -> None:
    outputs, inputs = args.output, [Path(os.path.expanduser(name)) for name in (*sources, args.target) if name]
    inputs += MEASURED.values()
    try:
        for path in outputs:
            reports.check(path, inputs, homes)
        with progress("working") if sys.stderr.isatty() else nullcontext():
            table = make()
        try:
            for path in outputs:
                reports.write(table, path)
        finally:  # last, as the reader of a pipe may be gone
            shown = reports.text(table, shutil.get_terminal_size().columns if sys.stdout.isatty() else math.inf)
            encoding = sys.stdout.encoding or "utf-8"
            print(shown.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        _drop_stdout()
    except (ValueError, OSError) as error:
        raise _BadInput(first_line(error)) from None


def _drop_stdout() -> None:
    """Sends standard output to the null device after a broken pipe, or Python's last flush would fail too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        args.run(args)
    except (_BadInput, ModelError, OptionError) as error:
        print(f"attnfuse: {reports.printable(str(error).removeprefix('attnfuse: '))}", file=sys.stderr)
        return 2
    except _OutOfMemory:
        advice = "try a smaller --batch or --tokens" if "batch" in args else "the GPU must be otherwise idle"
        print(f"attnfuse: out of memory; {advice}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
