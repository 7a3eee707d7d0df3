"""The problems that calibration times: seeded draws that span what models do."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import NamedTuple

from attnfuse.cost_model import families

OPERAND = 1 << 29  # the most bytes of one tensor
_SEED, _ROUNDS, _SERIES = 7, 9, 10
_WRITTEN = 1 << 27  # the most scores that are written out
_FLOPS = {2: 1.2e12, 4: 6e10}


@dataclass(frozen=True)
class Probe:
    batch: int = 1
    heads: int = 1  # of k and v
    group: int = 1
    queries: int = 1
    keys: int = 1
    channels: int = 64
    value_channels: int = 64
    rope: int = 0  # the channels of a second key, which the heads share
    latent: bool = False
    itemsize: int = 2
    causal: bool = False
    window: int = 0
    program: str = ""  # "cap", "alibi", "bias", or a "table" by distance
    keep: str = ""  # a mask of data, over "keys" or over "pairs"
    fills: bool = False  # the mask's fill is finite, so empty rows need the repair
    layout: str = ""  # "varlen" or "paged". The lengths are then those of the longest sequence
    page: int = 0

    @property
    def scores(self) -> int:
        return self.batch * self.heads * self.group * self.queries * self.keys

    def fits(self, scores: float) -> bool:
        rows = self.batch * self.heads * max(self.group * self.queries, self.keys)
        pairs = self.queries * self.keys * (self.heads * self.group if self.program else self.batch)
        dense = self.program or self.keep or self.window or self.queries != self.keys
        sizes = rows * (self.channels + self.rope), bool(dense) * pairs
        flops = 2 * self.scores * (self.channels + self.rope + self.value_channels)
        return self.scores <= scores and max(sizes) * self.itemsize <= OPERAND and flops <= _FLOPS[self.itemsize]


class Job(NamedTuple):
    probe: Probe
    runner: str  # a family of ours, "sdpa", "sdpa without cudnn" or "written out"
    training: bool = False


def _between(rng: random.Random, low: float, high: float) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def _variant(rng: random.Random, phase: str) -> Probe:
    """Draws the properties of a problem that a kernel is compiled for, which is all but its sizes."""
    if phase == "latent":
        keep = rng.choice(("", "keys"))
        return Probe(group=16, channels=512, value_channels=512, rope=64, latent=True, keep=keep, fills=bool(keep))
    channels = rng.choices((32, 48, 64, 80, 96, 128, 160, 192, 256, 512), (2, 1, 10, 2, 2, 12, 1, 2, 3, 1.5))[0]
    probe = Probe(group=rng.choice((1, 4)), channels=channels, value_channels=channels)
    if channels == 192:
        probe = replace(probe, group=1, channels=128, value_channels=128, rope=64)
    elif channels <= 128 and rng.random() < 0.12:
        probe = replace(probe, itemsize=4)
    extra = rng.choices(("", "window", "cap", "alibi", "bias", "table", "keys", "pairs"), (9, 2, 1, 1, 2, 1, 4, 2))[0]
    if extra in ("keys", "pairs"):
        probe = replace(probe, keep="keys" if phase == "decode" else extra, fills=rng.random() < 0.6)
    elif extra == "window":
        probe = replace(probe, window=int(phase != "decode"))
    else:
        probe = replace(probe, program=extra)
    causal = phase != "decode" and extra != "pairs" and (extra == "window" or rng.random() < 0.55)
    return replace(probe, causal=causal)


def _sized(rng: random.Random, variant: Probe, phase: str, odd: bool) -> Probe:
    """Draws sizes for a variant.

    It avoids changes to or from 1 and multiples of 16, for which Triton would compile again.
    """

    def length(low: int, high: int) -> int:
        drawn = _between(rng, low, high)
        return drawn | 1 if odd else -(-drawn // 64) * 64

    if phase in ("decode", "latent"):
        queries, keys = 1, length(48, 1 << 16)
    elif phase == "few":
        queries, keys = rng.choice((2, 3, 4, 5, 7, 8, 12, 15, 20, 28, 40)), length(64, 1 << 15)
    elif phase == "chunk":
        queries = length(24, 2048)
        keys = max(length(32, 1 << 15), queries + 64 if variant.causal else 0)
    else:
        queries = keys = length(24, 1 << 14)
    batch = max(_between(rng, 1.5, 128 if keys > queries else 64), 2)
    groups = (16, 16, 32, 64, 128, 128) if variant.latent else (2, 4, 4, 7, 8, 8, 12)
    return replace(
        variant,
        batch=batch + (batch % 16 == 0),
        heads=1 if variant.latent else rng.choice((2, 2, 4, 8) if variant.group > 1 else (2, 4, 8, 12, 20)),
        group=rng.choice(groups) if variant.group > 1 else 1,
        queries=queries,
        keys=keys,
        window=variant.window and _between(rng, 16, max(keys // 2, 17)),
    )


def _series(rng: random.Random, phase: str, scores: float = math.inf) -> Iterator[Probe]:
    variant, odd = _variant(rng, phase), rng.random() < 0.5
    return (probe for _ in count() if (probe := _sized(rng, variant, phase, odd)).fits(scores))


def _jobs(rng: random.Random, probe: Probe, training: bool) -> Iterator[Job]:
    for runner in ("split_kv",) if probe.latent else ("backward", "flash") if training else ("flash", "split_kv"):
        yield Job(probe, runner)
        if probe.itemsize == 2 and probe.channels >= 32 and (probe.latent or runner != "split_kv"):
            yield Job(probe, families.filed_as(runner, "sm90"))
    if probe.keep:
        yield Job(probe, "summary")
    if not probe.latent and (probe.itemsize == 2 or probe.fits(_WRITTEN)):
        yield from (Job(probe, "sdpa", both) for both in (False, True)[: 1 + training])
        if probe.itemsize == 2 and rng.random() < 0.3:
            yield Job(probe, "sdpa without cudnn", training)


def _uneven(rng: random.Random) -> Iterator[list[Job]]:
    """Yields jobs on ragged batches and paged caches, which only our kernels run."""
    for layout, phase in (
        ("varlen", "prefill"),
        ("paged", "chunk"),
        ("paged", rng.choice(("decode", "decode", "latent"))),
    ):
        channels, causal = (
            rng.choice((64, 128, 128, 128, 256)),
            phase == "chunk" or (phase == "prefill" and rng.random() < 0.7),
        )
        variant = Probe(group=rng.choice((1, 4, 4)), channels=channels, value_channels=channels, causal=causal)
        variant = replace(_variant(rng, phase), keep="", fills=False) if phase == "latent" else variant
        variant = replace(variant, layout=layout, page=rng.choice((16, 16, 64, 256)) * (layout == "paged"))
        sized = (probe for _ in count() if (probe := _sized(rng, variant, phase, False)).fits(1 << 32))
        jobs = (job for probe in islice(sized, _SERIES) for job in _jobs(rng, probe, layout == "varlen"))
        yield [job for job in jobs if "sdpa" not in job.runner and (phase != "decode" or job.runner == "split_kv")]


def _pytorch_only(rng: random.Random) -> Iterator[list[Job]]:
    """Yields jobs for PyTorch's kernels.

    Those need no compiling, so the jobs vary in everything, alignment included.
    """

    def probe(phase: str, scores: float) -> Probe:
        found = next(one for _ in count() if (one := next(_series(rng, phase, scores))).itemsize == 2)
        unit = rng.choice((1, 2, 2, 4, 8))
        keys = max(found.keys // unit * unit, found.queries * (found.causal and found.queries < found.keys))
        return replace(found, keys=keys, queries=keys if found.queries == found.keys else found.queries)

    for phase, training in (("decode", False), ("prefill", False), ("prefill", True), ("chunk", False)):
        yield [Job(probe(phase, 1 << 30), "sdpa", training) for _ in range(10 if phase == "chunk" else 30)]
        yield [Job(probe(phase, 1 << 23), "written out", training)]


def batches() -> list[list[Job]]:
    """Returns all the jobs, in an order in which any first part is a fair sample, since a slow machine does not
    finish.
    """
    (rng, other, third), found = (random.Random(_SEED + at) for at in range(3)), []
    forward = ("prefill", "decode", "chunk", "few", "prefill", "latent", "decode", "prefill", "chunk", "decode")
    steps = [*((phase, False) for phase in forward), *[("prefill", True)] * 3, ("chunk", True)]
    for _ in range(_ROUNDS):
        for phase, training in rng.sample(steps, len(steps)):
            probes = list(islice(_series(rng, phase, 1 << 30 if training else math.inf), _SERIES))
            found.append([job for probe in probes for job in _jobs(rng, probe, training)])
            if phase != "latent":
                found.append([Job(next(_series(rng, phase, _WRITTEN)), "written out", training)])
        found += [*_pytorch_only(other), *_uneven(third)]
    return found
