"""The `torch.compile` backend."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch.utils._sympy.numbers import int_oo

from attnfuse.rewriter import checkpoints, copies, draws, reruns, switches
from attnfuse.rewriter.options import OptionError, parse
from attnfuse.rewriter.pricing import Context
from attnfuse.rewriter.report import Report
from attnfuse.rewriter.rewrite import Pass
from attnfuse.rewriter.scope import locate
from attnfuse.runtime.waits import waiting


def _guard(condition: sympy.Basic) -> bool:
    mode = detect_fake_mode()
    if mode is None or (env := mode.shape_env) is None or env.frozen:
        return False
    for symbol in condition.free_symbols:
        # Sizes that depend on data cannot be guarded on, and a range given to `mark_dynamic` must not be narrowed.
        if (
            env.is_unbacked_symint(symbol)
            or env.var_to_range[symbol].upper != int_oo
            or env.var_to_range[symbol].lower > 2
        ):
            return False
    return all(bool(env.evaluate_expr(part)) for part in sympy.And.make_args(condition))


class Backend:
    """Rewrites each graph and hands it on. Sites are added to `report`, if there is one.

    A caller that has given the nodes their paths passes the `verdicts` of the globs on those.
    """

    __name__ = "attnfuse"

    def __init__(
        self,
        options: Mapping[str, Any],
        report: Report | None = None,
        untraced: Mapping[str, int] | None = None,
        verdicts: Mapping[str, bool] | None = None,
    ) -> None:
        self.options, self.report, self.untraced = dict(options), report, untraced or {}
        self.verdicts = verdicts
        parse(self.options, pricing_only=report is not None)  # bad options fail here, not at the first call

    def __eq__(self, other: object) -> bool:
        """Compares options and report, because Dynamo reuses compiled code only for an equal backend."""
        return isinstance(other, Backend) and self.options == other.options and self.report is other.report

    def __deepcopy__(self, _: Any) -> "Backend":
        """Returns this same backend, because transformers deep-copies the configuration that holds one."""
        return self

    def __hash__(self) -> int:
        return hash(tuple(sorted(self.options)))

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        inductor: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        given = parse({**self.options, **(options or {})}, pricing_only=self.report is not None)
        given = given.resolved(locate(module, given.globs) if self.verdicts is None else self.verdicts)
        try:
            settings = {**torch._inductor.list_mode_options(mode or "default"), **given.inductor, **(inductor or {})}
        except RuntimeError as error:
            raise OptionError(f"attnfuse: {error}") from None
        graphs = bool(settings.get("triton.cudagraphs", torch._inductor.config.triton.cudagraphs))
        rewrite = Pass(
            given, Context(graphs or given.then == "cudagraphs", _guard, wrapped=True, untraced=self.untraced)
        )
        with waiting("finding the attention in a graph, and choosing its kernels"):
            sites = rewrite.run(module)
        if any(site.kernel == "sdpa" for site in sites):
            switches.guard()
        saved = copies.saved_inputs(module.graph), copies.saved_outputs(module.graph)
        if given.then == "inductor":
            from attnfuse.rewriter.inductor import compile_graph

            with waiting("Inductor is compiling the rest of the graph"):
                compiled = compile_graph(module, inputs, settings)
        else:
            draws.keep(module.graph)
            if given.then == "eager":
                checkpoints.uncompiled(module)
            extras = {"options": dict(given.inductor)} if given.inductor else {}
            compiled = torch._dynamo.lookup_backend(given.then)(module, list(inputs), **extras)
        if self.report is not None:  # only now: the next backend may have had Dynamo start the frame again
            self.report.sites += sites
        compiled = copies.guarded(compiled, *saved)
        return reruns.in_step(compiled, rewrite.source) if rewrite.source else compiled

    def reset(self) -> None:
        """Frees Inductor's CUDA graphs. `torch._dynamo.reset` calls this."""
        if torch.cuda.is_initialized():
            from torch._inductor.cudagraph_trees import reset_cudagraph_trees

            reset_cudagraph_trees()


default_backend = Backend({})
