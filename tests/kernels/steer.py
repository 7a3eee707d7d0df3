"""Steers the cost model in calls that come through a door. `patch` is `setattr`, or monkeypatch's."""

from dataclasses import replace
from functools import lru_cache

from attnfuse.cost_model import backward, choose, ours, profiles
from attnfuse.cost_model.cost import Cost
from attnfuse.kernels.sm90 import trust
from attnfuse.rewriter.pricing import Pricer
from attnfuse.runtime import bind, dispatch


def forget(patch):
    """No plan or launch of another test is used, and none of this one's is kept."""
    for module, name in ((choose, "_planned"), (dispatch, "_priced"), (bind, "table"), (bind, "_kin")):
        patch(module, name, lru_cache(None)(getattr(module, name).__wrapped__))


def pin(patch, **pinned):
    """Gives every call those of these `Pins` that it lacks."""

    def steered(price):
        return lambda *args: price(
            *args[:-1], replace(args[-1], **{k: getattr(args[-1], k) or pinned[k] for k in pinned})
        )

    forget(patch)
    for module in (ours, backward):
        patch(module, "price", steered(module.price))


def favour(patch, cheapest):
    """The backend prices as for an H100 on which our kernels win just where `cheapest(pricer, problem)` holds."""
    h100, real = profiles.target("h100"), Pricer.offer

    def offer(pricer, kernel, problem, pins):
        return real(pricer, kernel, problem, pins)._replace(cost=Cost(1e-3 if cheapest(pricer, problem) else 1e9))

    patch(profiles, "of", lambda device: h100)
    patch(Pricer, "offer", offer)


def plans(patch):
    """Gets the plans of each pass, forward or backward, that is bound from now on."""
    found, real = [], trust.first_call
    forget(patch)
    patch(trust, "first_call", lambda task, tensors: found.append(task.plans) or real(task, tensors))
    return found


def take_gluon(patch, family="sm90"):
    """Wherever a Gluon kernel serves, in the simulator too."""
    device = replace(profiles.interpreted(), portable_only=False)
    patch(profiles, "interpreted", lambda: device)
    pin(patch, family=family)
