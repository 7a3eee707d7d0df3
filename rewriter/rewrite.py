"""The pass itself: lower, match, choose and replace, in a graph and the regions inside it."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from attnfuse.patterns import indexers as patterns
from attnfuse.patterns import sites, sparse
from attnfuse.patterns.aliases import Aliases
from attnfuse.patterns.match import Match, Matcher, Miss
from attnfuse.patterns.nodes import Stop, example, name
from attnfuse.rewriter import breaks, described, flex, foreign, indexers, reruns, splitting
from attnfuse.rewriter.checkpoints import extend_policy
from attnfuse.rewriter.checks import Checks
from attnfuse.rewriter.choose import Decision, choose
from attnfuse.rewriter.copies import Copies
from attnfuse.rewriter.drafts import gains
from attnfuse.rewriter.drafts.sketch import Draft
from attnfuse.rewriter.drafts.trials import Chosen, Outcome, try_all
from attnfuse.rewriter.lowering import Shadow, autocast_regions
from attnfuse.rewriter.options import OptionError, Options
from attnfuse.rewriter.pricing import Context, Pricer
from attnfuse.rewriter.replace import Replacer
from attnfuse.rewriter.report import Site, module_of, source_of
from attnfuse.rewriter.switches import sdpa_kernels

# Operators that run their subgraphs as they stand, so that a rewrite inside is a rewrite like any other.
REGIONS = {
    "cond",
    "tag_activation_checkpoint",
    "wrap",
    "wrap_with_autocast",
    "wrap_with_set_grad_enabled",
    "invoke_subgraph",
}
_TRANSFORMS = (
    "_make_dual",
    "_enter_dual_level",
    "enter_dual_level",
    "_grad_increment_nesting",
    "_jvp_increment_nesting",
)


class NotUnderstood(RuntimeError):
    """Under `strict`: something that looks like attention was not matched."""


@lru_cache(maxsize=256)
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def _failed(error: Exception, options: Options) -> str:
    """The reason for a site that an error of ours leaves alone."""
    if options.strict or isinstance(error, OptionError):
        raise error
    cause = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
    _warn_once(f"attnfuse left attention alone after an internal {type(error).__name__}; strict=True raises it")
    return f"internal error ({cause}); strict=True raises it"


class Pass:
    """With `options.target`, sites are priced and the graph stays as it is."""

    # A subclass may put something other than our kernels in the place of a site.
    choose = staticmethod(choose)
    replacer = Replacer
    saves = True  # whether that has a backward, which later writes must not reach
    asserts = True  # whether the graph may hold an assertion
    takes_over = True  # whether that may stand in for other libraries' operators

    def __init__(self, options: Options, context: Context) -> None:
        self.options, self.context = options, context
        self.source: fx.GraphModule | None = None  # if a site has dropout, the graph before any such was replaced
        self._whole: fx.GraphModule

    def run(self, module: fx.GraphModule) -> list[Site]:
        self._whole, self.context = module, replace(self.context, sdpa=sdpa_kernels(module))
        return self._run(module, (), cache(partial(Aliases, module.graph)))

    def _run(self, module: fx.GraphModule, autocast: tuple[tuple, ...], aliases: Callable[[], Aliases]) -> list[Site]:
        place = {node: at for at, node in enumerate(module.graph.nodes)}
        found: list[tuple[fx.Node, Site]] = []
        for node, body, regions in _regions(module):
            found += [(node, site) for site in self._run(body, autocast + regions, aliases)]
        found += [
            (node, described.settle(node, self.options, self.context)) for node in place if described.is_one(node)
        ]
        taken: set[Any] = set()
        found += [(node, site) for node in place for site in self._fused(module, node, taken, self.options)]
        if taken and not self.options.target:
            extend_policy(module, False, False, taken)
        if calls := list(filter(sites.may_hold_an_anchor, module.graph.nodes)):
            try:
                shadow, whole = Shadow(module, autocast), aliases()
                matcher = Matcher(shadow.graph, lambda end: self.context.open_ended or _needs_gradients(shadow, end))
            except Exception as error:
                found += [(node, _site(node, False, None, _failed(error, self.options))) for node in calls]
            else:
                found += self._rewrite(shadow, matcher, whole)
        picks = list(filter(patterns.may_be_one, module.graph.nodes))
        if picks and self.takes_over and not _is_transformed(module.graph):
            try:
                found += self._indexers(Shadow(module, autocast, indexing=True))
            except Exception as error:
                found += [(node, _site(node, False, None, _failed(error, self.options))) for node in picks]
        if any(described.is_one(node) or foreign.is_one(node) for node in place):
            module.recompile()
        return [site for _, site in sorted(found, key=lambda pair: place.get(pair[0], len(place)))]

    def _fused(self, module: fx.GraphModule, node: fx.Node, taken: set[Any], options: Options) -> list[Site]:
        """The operators of other libraries that a node is, or holds in the two passes of an `autograd.Function`.

        Those that are replaced join `taken`.
        """
        if self.takes_over and foreign.is_one(node):
            try:
                operator, site = foreign.operator_of(node), foreign.take_over(node, options, self.context)
                taken.update([operator] * bool(site.kernel))
                return [site]
            except Exception as error:
                return [_site(node, False, None, _failed(error, self.options))]
        if sites.is_foreign(node) or sites.is_jagged(node):
            return [_site(node, False, None, "it is a fused operator already")]
        found, exact = [], replace(options, precision=None)  # a backward follows
        for body in _bodies(module, node) if name(node) == "autograd_function_apply" else ():
            inner = [site for each in list(body.graph.nodes) for site in self._fused(body, each, taken, exact)]
            found += [replace(site, module=site.module or module_of(node)) for site in inner]
            body.recompile()
        return found

    def _rewrite(self, shadow: Shadow, matcher: Matcher, aliases: Aliases) -> list[tuple[fx.Node, Site]]:
        found: dict[fx.Node, Site] = {}
        chosen: Chosen = []
        transformed = _is_transformed(shadow.graph)
        count = sum(self.context.stands_for(module_of(anchor)) for anchor in matcher.anchors)
        splitter = splitting.Splitter(self._whole.graph, matcher.hints, self.context.guard, _warn_once)
        judge = partial(self._judge, shadow=shadow, matcher=matcher, aliases=aliases, splitter=splitter)
        drafts = Outcome() if transformed else self._drafts(shadow, matcher, judge, count)
        for anchor in (anchor for anchor in matcher.anchors if anchor not in drafts.settled):
            try:
                match = self._match(anchor, shadow, matcher, transformed)
                if isinstance(match, Miss):
                    found[anchor] = self._missed(anchor, match, shadow, drafts.remarks.get(anchor, ""))
                else:
                    found[anchor] = judge(match, count, chosen, remark=drafts.remarks.get(anchor, ""))
            except NotUnderstood:
                raise
            except Exception as error:
                found[anchor] = replace(_site(anchor, False, None, _failed(error, self.options)), _suspicious=True)
        reported = {**{anchor: [site] for anchor, site in found.items()}, **drafts.settled}
        chosen += drafts.chosen
        if chosen and not self.options.target:
            for draft in drafts.kept:
                draft.commit(shadow)
            replacer = self.replacer(shadow, matcher.memory)
            for match, decision, copies in sorted(chosen, key=lambda site: matcher.memory.position[site[0].result]):
                try:
                    replacer.replace(match, decision, copies)
                except Exception as error:
                    reason = _failed(error, self.options)
                    reported[match.anchor] = [replace(x, kernel=None, reason=reason) for x in reported[match.anchor]]
            replacer.clean_up(Checks(shadow, matcher, self.context.guard) if self.asserts else None)
            spellings = {match.is_sdpa for match, *_ in chosen if not match.is_flex}
            fused = {shadow.origin[match.anchor].target for match, *_ in chosen if match.is_flex}
            extend_policy(shadow.module, True in spellings, False in spellings, fused)
            shadow.module.graph.lint()
            shadow.module.recompile()
        return [(shadow.origin[anchor], site) for anchor, each in reported.items() for site in each]

    def _indexers(self, shadow: Shadow) -> list[tuple[fx.Node, Site]]:
        matcher = Matcher(shadow.graph, lambda end: self.context.open_ended or _needs_gradients(shadow, end))
        found, spine = [], list[fx.Node]()
        for anchor in (anchor for anchor in shadow.picks if anchor in matcher.live):
            try:
                match = patterns.match(matcher, anchor)
            except Stop as stop:
                found.append((shadow.origin[anchor], _site(anchor, False, None, f"as an indexer: {stop}")))
                continue
            decision = Decision(None, "its module is ruled out by include or exclude")
            if self.options.allows(module_of(anchor)):
                decision = indexers.choose(match, self.options, matcher.hints, self.context)
            site = _site(anchor, True, decision.kernel, decision.reason)
            found.append((shadow.origin[anchor], replace(site, candidates=dict(decision.choice.prices))))
            if decision.kernel and not self.options.target:
                indexers.put(match, decision, self.options, shadow, matcher.live)
                spine += map(shadow.carrier, match.spent)
        if spine:
            Replacer(shadow, matcher.memory).clean_up(Checks(shadow, matcher, self.context.guard), spine)
            shadow.module.graph.lint()
            shadow.module.recompile()
        return found

    def _drafts(self, shadow: Shadow, matcher: Matcher, judge: Callable[..., Site], count: int) -> Outcome:
        try:
            return try_all(shadow, matcher, judge, count, self.options.allows)
        except Exception as error:
            return Outcome(remarks=dict.fromkeys(matcher.anchors, _failed(error, self.options)))

    def _match(self, anchor: fx.Node, shadow: Shadow, matcher: Matcher, transformed: bool) -> Match | Miss:
        match = Miss("it lies under a torch.func transform", (anchor,), False) if transformed else matcher.match(anchor)
        if isinstance(match, Match) and self._may_run_again(shadow, match) and not match.differentiable:
            return matcher.match(anchor, differentiable=True)  # as its recomputation will be
        return match

    def _missed(self, anchor: fx.Node, miss: Miss, shadow: Shadow, remark: str) -> Site:
        nodes = tuple(dict.fromkeys(_show(shadow.origin[node]) for node in miss.nodes))
        where = "" if miss.nodes[0] is anchor else f"stopped at {shadow.origin[miss.nodes[0]].name}: "
        reason = where + _remarked(miss.reason, remark) + breaks.remark(self._whole, anchor)
        site = replace(_site(anchor, False, None, reason), _stopped_at=nodes, _suspicious=miss.suspicious)
        if self.options.strict and miss.suspicious and self.options.allows(module_of(anchor)):
            raise NotUnderstood(
                f"attnfuse does not understand the attention at {site.source or anchor.name}: {site.reason}"
            )
        return site

    def _judge(
        self,
        match: Match,
        count: int,
        chosen: Chosen,
        shadow: Shadow,
        matcher: Matcher,
        aliases: Aliases,
        splitter: splitting.Splitter,
        draft: Draft | None = None,
        remark: str = "",
    ) -> Site:
        anchor, again = match.anchor, self._may_run_again(shadow, match)
        allowed = self.options.allows(module_of(anchor))
        if match.attention.dropout and not self.options.target:
            self.source = self.source or reruns.duplicate(self._whole)
        if not allowed:
            return _site(anchor, True, None, "its module is ruled out by include or exclude")
        if match.escapes:
            reason = "its scores or weights are used elsewhere too, as with output_attentions=True"
            reason = (match.unserved or reason) + breaks.remark(self._whole, anchor)
            return replace(
                _site(anchor, True, None, _remarked(reason, remark)),
                _stopped_at=tuple(_show(shadow.origin[n]) for n in match.escapes),
            )
        try:
            shards = splitter.split(match)
        except Stop as stop:
            return _site(anchor, True, None, str(stop))
        trains = again or _needs_gradients(shadow, match.result)
        if match.is_flex and (reason := flex.objection(match, trains) or ""):
            return _site(anchor, True, None, reason)
        end = shadow.origin[match.result]
        now, later = (self.saves and x for x in (_needs_gradients(shadow, match.result), self.context.open_ended))
        copies = Copies(aliases, match, end, now, later, self.context.wrapped)
        context = replace(self.context, needs_gradients=trains, sites=count, exchanges=bool(shards and shards.binds))
        context = context if shards else replace(context, copied=copies.size(count) + gains.extra_bytes(match, draft))
        if reason := splitting.objection(shards, draft, lambda x: self.choose(x, self.options, matcher.hints, context)):
            return _site(anchor, True, None, reason)
        priced = shards.priced() if shards else match if draft else replace(match, sparse=sparse.forms(matcher, match))
        decision = self.choose(priced, self.options, matcher.hints, context)
        if self.options.kernel == "auto" and gains.wants_one_sdpa(decision, match, draft, context):
            decision = self.choose(priced, replace(self.options, kernel="sdpa"), matcher.hints, context)
            decision = replace(decision, reason="one call of SDPA is no slower than several")
        if self.options.kernel == "auto":
            decision = gains.reviewed(decision, match, draft, matcher.hints)
        decision = splitting.reviewed(decision, shards)
        remark = draft.remark if draft and decision.kernel else remark
        decision = replace(decision, reason=_remarked(decision.reason, remark))
        if decision.kernel is not None:
            chosen.append((match, decision, copies))
        site = _site(anchor, True, decision.kernel, decision.reason)
        choice = decision.choice
        site = replace(site, candidates=dict(choice.prices), measured=choice.measured, precision=decision.precision)
        if not (target := self.options.target):
            return site
        pricer = Pricer(decision.form or priced, self.options, target, target, context)
        return replace(site, _problem=pricer.problem(matcher.hints), _backward=context.needs_gradients)

    def _may_run_again(self, shadow: Shadow, match: Match) -> bool:
        """Whether it has dropout and no gradients, as in the first run of a reentrant checkpoint."""
        return bool(match.attention.dropout) and not (self.options.target or _needs_gradients(shadow, match.result))


def _is_transformed(graph: fx.Graph) -> bool:
    return any(name(node) in _TRANSFORMS for node in graph.nodes if node.op == "call_function")


def _needs_gradients(shadow: Shadow, result: fx.Node) -> bool:
    return any(getattr(value, "requires_grad", False) for value in tree_leaves(example(shadow.origin[result])))


def _remarked(reason: str, remark: str) -> str:
    return reason if remark in reason else f"{reason}; {remark}"


def _site(node: fx.Node, matched: bool, kernel: str | None, reason: str) -> Site:
    return Site(module_of(node), source_of(node), matched, kernel, reason)


def _show(node: fx.Node) -> str:
    inputs = ", ".join(source.name for source in node.all_input_nodes)
    return f"{node.name} = {name(node) or node.op}({inputs})" + (f"  # {source}" if (source := source_of(node)) else "")


def _bodies(module: fx.GraphModule, node: fx.Node) -> list[fx.GraphModule]:
    found = (getattr(module, str(source.target), None) for source in node.all_input_nodes if source.op == "get_attr")
    return [body for body in found if isinstance(body, fx.GraphModule)]


def _regions(module: fx.GraphModule) -> Iterator[tuple[fx.Node, fx.GraphModule, tuple[tuple, ...]]]:
    seen: set[Any] = set()
    for node, autocast in autocast_regions(module.graph):
        if isinstance(node.target, torch._ops.HigherOrderOperator) and name(node) in REGIONS:
            for body in _bodies(module, node):
                if body not in seen:
                    seen.add(body)
                    yield node, body, autocast + ((node.args[:4],) if name(node) == "wrap_with_autocast" else ())
