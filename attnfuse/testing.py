"""Pattern tests for your own attention: is it fused, and does it still give eager's values?"""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from attnfuse import api
from attnfuse.rewriter.report import Report, Site

__all__ = ["assert_fused", "assert_not_fused"]

_FP8_ERROR = 2.0**-3  # of the largest value: one rounding of a weight and one of v


def assert_fused(fn: Callable[..., Any], *args: Any, **options: Any) -> Report:
    """Fails unless `fn(*args)` has attention, all of it is rewritten, and the results and inputs end up as in eager.

    The `AssertionError` gives each site's reason, and the nodes at which matching stopped. Values may differ from
    eager's by [its own rounding error](limits.md#departures-from-eager), and at a quantised site by a further eighth
    of the largest value. Gradients are off unless an argument requires one, and they are not compared. Call `eval()` on
    a model with dropout in its attention, because the draws differ from eager's.

    Args:
        fn: A module or a function. To give it keywords, wrap it, as in `lambda x: model(x, use_cache=False)`.
        *args: The arguments of `fn`.
        **options: The backend's [options](options.md). `kernel` defaults to `"triton"` for CUDA tensors and to
            `"reference"` for others, so that no price decides the test. To run the real kernels on a CPU, pass
            `kernel="triton"` with `TRITON_INTERPRET=1` in the environment.

    Returns:
        The report.
    """
    report = _run_and_compare(fn, args, options)
    missed = [site for site in report.sites if site.kernel is None and (site.matched or site._suspicious)]
    if missed or not any(site.kernel for site in report.sites):
        raise AssertionError(
            "\n".join(["attention was not fused", *map(_describe, missed or report.sites), str(report)])
        )
    return report


def assert_not_fused(fn: Callable[..., Any], *args: Any, **options: Any) -> Report:
    """Fails if anything in `fn(*args)` is rewritten, or if the results differ from eager's.

    It takes and returns what `assert_fused` does.
    """
    report = _run_and_compare(fn, args, options)
    if fused := [site for site in report.sites if site.kernel is not None]:
        raise AssertionError("\n".join(["attention was fused", *map(_describe, fused)]))
    return report


def _describe(site: Site) -> str:
    head = f"{site.module or 'the function'} at {site.source}: {site.kernel + ', ' if site.kernel else ''}{site.reason}"
    return "\n    ".join([head, *site._stopped_at])


def _copy(args: Sequence[Any]) -> Any:
    """Returns copies of the arguments that a run may write to, with the same strides and the same shared memory."""
    plain = {id(x): x.detach() for x in tree_leaves(args) if isinstance(x, Tensor)}
    copies = copy.deepcopy(plain)
    return tree_map_only(Tensor, lambda x: copies[id(x)].requires_grad_(x.requires_grad), args)


def _outcome(call: Callable[..., Any], args: Sequence[Any]) -> list[Tensor]:
    with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        return [x.detach() for x in tree_leaves((call(*args), args)) if isinstance(x, Tensor)]


def _in_fp64(fn: Callable[..., Any], args: Sequence[Any]) -> list[Tensor] | None:
    try:
        wide = copy.deepcopy(fn).double() if isinstance(fn, torch.nn.Module) else fn
        return _outcome(wide, tree_map_only(Tensor, lambda x: x.double() if x.is_floating_point() else x, _copy(args)))
    except (RuntimeError, TypeError):  # it holds tensors of its own, in a narrower type
        return None


def _run_and_compare(fn: Callable[..., Any], args: Sequence[Any], options: dict[str, Any]) -> Report:
    tensors = [x for x in tree_leaves(args) if isinstance(x, Tensor)]
    options = {"kernel": "triton" if any(x.is_cuda for x in tensors) else "reference", **options}
    api.check_model(fn, options)
    reports = []

    def rewritten(*args: Any) -> Any:
        result, report = api.run_once(fn, args, {}, options)
        reports.append(report)
        return result

    with torch.set_grad_enabled(torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
        want, got, exact = _outcome(fn, _copy(args)), _outcome(rewritten, _copy(args)), _in_fp64(fn, args)
    if len(got) != len(want):
        raise AssertionError(f"{len(got)} tensors came back, and eager gives {len(want)}\n{reports[0]}")
    least = _FP8_ERROR if any(site.precision for site in reports[0].sites) else 1e-5
    for at, (ours, eager) in enumerate(zip(got, want, strict=True)):
        if fault := _difference(ours, eager, exact[at] if exact and len(exact) == len(want) else None, least):
            raise AssertionError(f"tensor {at} of the results and arguments {fault}\n{reports[0]}")
    return reports[0]


def _difference(ours: Tensor, eager: Tensor, exact: Tensor | None, least: float = 1e-5) -> str | None:
    """Describes how `ours` differs from eager's result, or returns None if it is close enough.

    It may be off by twice eager's own error against fp64, plus the `least` share of the largest value.
    """
    if (ours.shape, ours.dtype) != (eager.shape, eager.dtype):
        return f"is {ours.dtype}{list(ours.shape)}, and eager's is {eager.dtype}{list(eager.shape)}"
    if not eager.is_floating_point() or not eager.numel():
        return None if torch.equal(ours, eager) else "differs from eager's"
    precision = torch.finfo(eager.dtype).eps
    ours, eager = ours.double(), eager.double()
    finite = eager.isfinite()
    if not torch.allclose(ours[~finite], eager[~finite], equal_nan=True) or not ours[finite].isfinite().all():
        return f"has {int((~ours.isfinite()).sum())} NaN or inf, not where eager has its {int((~finite).sum())}"
    ours, eager = ours[finite], eager[finite]
    if not eager.numel():
        return None
    largest = eager.abs().max().item()
    if (
        exact is not None
        and exact.dtype == torch.float64
        and exact.shape == finite.shape
        and exact[finite].isfinite().all()
    ):
        # A row with no visible key can be another thing altogether in fp64. It must not widen the rule for the rest,
        # and either result will do for it.
        exact = exact[finite]
        moved = (exact - eager).abs() > math.sqrt(precision) * largest
        target = torch.where(moved & ((ours - eager).abs() < (ours - exact).abs()), eager, exact)
        allowed = 2 * (eager - exact).masked_fill(moved, precision * largest).abs().max().item()
    else:
        target, allowed = eager, 4 * precision * largest
    error, allowed = (ours - target).abs().max().item(), allowed + least * largest
    return None if error <= allowed else f"is off by {error:.3g}, where {allowed:.3g} is allowed"
