"""The public functions that compile a model, rewrite a graph, or explain what the backend would do."""

from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

import torch
from torch import fx

from attnfuse.rewriter import everywhere
from attnfuse.rewriter.backend import Backend
from attnfuse.rewriter.options import OptionError, parse
from attnfuse.rewriter.pricing import Context
from attnfuse.rewriter.propagate import example_values
from attnfuse.rewriter.report import Report, Site
from attnfuse.rewriter.rewrite import Pass
from attnfuse.rewriter.scope import locate, read_paths


def backend(**options: Any) -> Callable[..., Any]:
    """Returns a `torch.compile` backend with these [options](options.md).

    Use it when you also pass `mode=`, since `torch.compile` does not take `mode=` and `options=` together.
    """
    return Backend(options)


def enable(**options: Any) -> Report:
    """Makes every plain `torch.compile` in this process fuse attention before Inductor gets the graph.

    It is for launchers and libraries that take no other backend. The results are those of `backend="attnfuse"`, with
    these options and that call's own `mode` and `options`. Code that was compiled already is compiled again. Other
    backends are not touched.

    Returns:
        A report, to which each graph adds its sites when it is compiled.
    """
    if parse(options).then != "inductor":
        raise OptionError("attnfuse: enable hands each graph to Inductor, so it takes no option then")
    everywhere.use(Backend(options, report := Report()))
    return report


def disable() -> None:
    """Undoes `enable`. Code that was compiled in the meantime is compiled again at its next call."""
    everywhere.use(None)


def rewrite(graph_module: fx.GraphModule, example_inputs: Sequence[Any], **options: Any) -> Report:
    """Replaces the attention in an FX graph, in place, and returns a report on every site.

    The graph may come from Dynamo, `make_fx`, `torch.export` (its `module()`) or `symbolic_trace`. Symbolic sizes stay
    symbolic, and the graph stays differentiable. A graph from `symbolic_trace` keeps working for other sizes. It raises
    if an input has another rank or dtype, or breaks a size of 1 or an equality of sizes that the rewrite relied on.
    """
    if not isinstance(graph_module, fx.GraphModule):
        advice = "; pass its module()" if isinstance(graph_module, torch.export.ExportedProgram) else ""
        raise TypeError(f"attnfuse: graph_module must be an fx.GraphModule, not {type(graph_module).__name__}{advice}")
    if not isinstance(example_inputs, list | tuple):
        raise TypeError(f"attnfuse: example_inputs must be a list or tuple, not {type(example_inputs).__name__}")
    given = parse(options)
    guarded = any("example_value" in node.meta for node in graph_module.graph.nodes)  # by Dynamo
    given = given.resolved((locate if guarded else read_paths)(graph_module, given.globs))
    context = Context(bool(given.inductor.get("triton.cudagraphs")), open_ended=not guarded)
    with example_values(graph_module, example_inputs):
        return Report(Pass(given, context).run(graph_module))


def explain(model: Callable[..., Any], **options: Any) -> Callable[..., Report]:
    """Returns a function that runs `model` once on its arguments, and reports what the backend does with each site.

    Without the option `target`, the prices are those of the inputs' device. They cover the backward if gradients are
    on. The report prints as a table, and each entry of its list `sites` has these fields:

    | Field | Meaning |
    | - | - |
    | `module`, `source` | The path of the module that holds the site, and its file and line |
    | `matched` | Whether the site was understood as attention |
    | `kernel` | The name of what runs the site, or `None` if it was left alone |
    | `reason` | Why that was chosen |
    | `candidates` | Each candidate's time on the device in µs, by name. `"unchanged"` is the code as it is |
    | `measured` | The names of the candidates that were timed on your GPU. The other times are predicted |
    | `precision` | `"fp8"` if the site's products are computed in 8 bits, and otherwise `None` |
    """
    check_model(model, options)
    return lambda *args, **kwargs: run_once(model, args, kwargs, options)[1]


def check_model(model: object, options: dict[str, Any]) -> None:
    if not callable(model):
        raise TypeError(f"attnfuse: the model must be a module or a function, not {type(model).__name__}")
    parse(options, pricing_only=True)


def run_once(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    options: dict[str, Any],
    on_run: Callable[[list[Site]], None] | None = None,
    untraced: Mapping[str, int] | None = None,
) -> tuple[Any, Report]:
    """Runs the model once through the backend, and returns its result and the report. Dynamo keeps nothing of it.

    The report has the sites of each graph once. `on_run` gets them whenever that graph runs.
    """
    from torch._dynamo.eval_frame import remove_from_cache
    from torch._dynamo.symbolic_convert import InstructionTranslator

    report = Report()
    inner = Backend({"then": lambda module, *_, **__: module.forward, **options}, report, untraced)
    frames: set[CodeType] = set()

    def recording(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        frames.add(InstructionTranslator.current_tx().f_code)
        before = len(report.sites)
        compiled, sites = inner(module, inputs), report.sites[before:]

        def run(*args: Any) -> Any:
            if on_run:
                on_run(sites)
            return compiled(*args)

        return run

    def call(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    target = getattr(model, "_orig_mod", model)
    recording.__name__ = Backend.__name__  # by which the transformers interface knows it
    call.__code__ = call.__code__.replace()  # Dynamo caches by code object
    limits = {"recompile_limit": 1024, "accumulated_recompile_limit": 1024, "automatic_dynamic_shapes": False}
    try:
        with torch._dynamo.config.patch(limits):
            return torch.compile(call, backend=recording)(*args, **kwargs), report
    except torch._dynamo.exc.BackendCompilerFailed as error:
        raise error.inner_exception from None
    finally:
        for code in frames:
            remove_from_cache(code)
