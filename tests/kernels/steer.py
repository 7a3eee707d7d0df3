"""Steers the cost model to the Gluon kernels. `patch` is `setattr`, or monkeypatch's."""

from dataclasses import replace

from attnfuse.cost_model import backward, hopper


def take_gluon(patch):
    """Wherever a Gluon kernel serves, and has not declined."""
    choose = hopper.choose

    def forced(price, problem, setting):
        return choose(price, problem, replace(setting, gluon=setting.gluon is not False))

    patch(hopper, "choose", forced)


def take_backward(patch, fused):
    """Makes the other form of the Gluon backward dear."""
    offer = hopper.backward
    patch(hopper, "backward", lambda *a: [tile if a[3] == fused else tile._replace(rate=1e-6) for tile in offer(*a)])
    patch(backward, "corrected", lambda *args: args[4].time)  # or the fit would keep these rates
