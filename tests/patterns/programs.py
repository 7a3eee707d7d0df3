"""Writes random attention programs, and near misses of them, as Python source."""

import random
from dataclasses import dataclass

import torch


@dataclass
class Program:
    source: str
    inputs: tuple
    must_fuse: bool

    def function(self):
        scope = {"torch": torch, "F": torch.nn.functional, "inf": float("inf")}
        exec(self.source, scope)
        return scope["attend"]


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.noise = torch.Generator().manual_seed(seed)
        self.lines, self.inputs = [], {}
        pick = self.random.choice
        self.b, self.hk, self.g = pick([1, 2, 3]), pick([1, 2, 3]), pick([1, 1, 2, 3])
        self.nq, self.nk, self.d = pick([1, 2, 5, 9, 19]), pick([1, 3, 5, 9, 37]), pick([1, 4, 5, 8])
        self.dv = pick([self.d, self.d, 3])
        self.square = self.chance(0.25)
        if self.square:
            self.b = self.hk = self.nq = self.nk = self.d = self.dv = 3
            self.g = 1
        self.h = self.hk * self.g

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *options):
        return self.random.choice(options)

    def say(self, *lines):
        self.lines += lines

    def given(self, tensor):
        self.inputs[f"x{len(self.inputs)}"] = tensor
        return f"x{len(self.inputs) - 1}"

    def normal(self, *shape):
        return torch.randn(shape, generator=self.noise)

    def integers(self, high, *shape):
        return torch.randint(high, shape, generator=self.noise)

    def broadcastable(self):
        return [self.pick(n, 1) for n in (self.b, self.h, self.nq)] + [self.nk]

    def operand(self, name, heads, length, channels):
        shape, order = (self.b, heads, length, channels), self.random.sample(range(4), 4)
        stored = self.given(self.normal(*(shape[dim] for dim in order)))
        self.say(
            f"{name} = {stored}.permute{tuple(order.index(dim) for dim in range(4))}" + self.pick("", ".contiguous()")
        )
        if heads != self.h:
            spread = f".expand(-1, {{}}, -1, -1).reshape({self.b}, {self.h}, {length}, {channels})"
            self.say(
                f"{name} = {name}"
                + self.pick(
                    f".repeat_interleave({self.g}, dim=1)",
                    f".repeat(1, {self.g}, 1, 1)",
                    "[:, :, None]" + spread.format(f"-1, {self.g}"),
                    ".unsqueeze(1)" + spread.format(f"{self.g}, -1"),
                )
            )

    def predicate(self, depth=0):
        if depth < 2 and self.chance(0.4):
            return f"({self.predicate(depth + 1)} {self.pick('&', '&', '|')} {self.predicate(depth + 1)})"
        n = self.random.randint(-2, 4)
        kind = self.random.randrange(13)
        if kind == 0:
            return f"(j < {self.given(self.integers(self.nk + 1, self.b))}.view(-1, 1, 1, 1))"
        if kind == 1:
            return f"({self.given(self.integers(3, self.b, self.nk))}[:, None, None, :] != 0)"
        if kind == 2:
            return self.given(self.normal(*self.broadcastable()) > -0.7)
        if kind == 3:
            documents = self.given(self.integers(2, max(self.nq, self.nk)).cumsum(0))
            return f"({documents}[i] == {documents}[j])"
        if kind == 4:
            return f"(j <= i + {self.given(torch.tensor(n))})"
        return self.pick(
            f"(j <= i + {n})",
            f"(i - j < {n})",
            f"((j - i).abs() <= {n})",
            f"(~(j > i + {self.nk - self.nq}))",
            f"(j < {n})",
            f"(i >= {n})",
            f"((i - j) % 3 != {n % 3})",
            f"((j - {n}) // 2 <= i // 2)",
            f"torch.ones({self.nq}, {self.nk}, dtype=torch.bool).{self.pick('tril', 'triu')}({n})",
        )

    def mask(self):
        keep, fill = self.predicate(), self.pick("-inf", "torch.finfo(s.dtype).min", "-1e9", "-1e4", "-30.0")
        finite = "-1e30" if fill in ("-inf", "-1e4") else fill  # adding -1e4 leaves only three digits of a score
        return self.pick(
            f"s = s.masked_fill(~{keep}, {fill})",
            f"s.masked_fill_({keep}.logical_not(), {fill})",
            f"s = torch.where({keep}, s, {fill})",
            f"s = s + torch.where({keep}, 0.0, {'-inf' if fill == '-inf' else finite})",
            f"s += (1 - {keep}.to(s.dtype)) * {finite}",
        )

    def step(self):
        kind = self.random.randrange(10)
        if kind < 4:
            return self.mask()
        if kind == 4:
            bias = self.normal(*self.broadcastable())
            hide = self.normal(*bias.shape) > self.pick(0.0, 9.0)
            return f"s = s + {self.given(bias.masked_fill(hide, self.pick(-float('inf'), torch.finfo().min)))}"
        if kind == 5:
            return f"s = s - {self.given(self.normal(self.h).abs())}[:, None, None] * (i - j).abs()"
        if kind == 6:
            return f"s = s + {self.given(self.normal(self.h, 7))}[:, (j - i).clamp(-3, 3) + 3]"
        if kind == 7:
            return f"s = s {self.pick('*', '/')} {self.given(self.normal(*self.pick((), (self.h, 1, 1))).abs() + 1)}"
        return self.pick("s = s * 0.5", "s /= 3.0", "s = torch.tanh(s / 2) * 2", "s = s.clamp(-2, 1.5)", "s = 0.25 * s")

    def product(self, result, left, right, labels):
        """`left` and `right` have the dimensions `labels` after (b, h)."""
        (a, b), out = labels.split("->")[0].split(","), labels[-2:]
        flipped = f"{right}.mT" if b[0] == out[1] else right
        order = "".join(self.random.sample("bh" + out, 4))
        back = tuple(order.index(c) for c in "bh" + out)
        self.say(
            f"{result} = "
            + self.pick(
                f"{left} @ {flipped}",
                f"torch.matmul({flipped}.mT, {left}.mT).mT",
                f"torch.einsum('bh{a},bh{b}->{order}', {left}, {right}).permute{back}",
                f"torch.bmm({left}.flatten(0, 1), {flipped}.flatten(0, 1)).unflatten(0, ({self.b}, {self.h}))",
            )
        )

    def program(self):
        for name, heads, length, channels in (
            ("q", self.h, self.nq, self.d),
            ("k", self.hk, self.nk, self.d),
            ("v", self.hk, self.nk, self.dv),
        ):
            self.operand(name, heads, length, channels)
        self.say(f"i, j = torch.arange({self.nq})[:, None], torch.arange({self.nk})")
        self.say(self.pick("pass", "q = q * 0.4", "k = k / 2.5", "q = -0.5 * q"))
        self.product("s", "q", "k", "ic,jc->ij")
        if self.chance(0.15):
            extra = self.given(self.normal(self.b, self.h, self.nq, 2)), self.given(self.normal(self.b, 1, 2, self.nk))
            self.say("s = s + {} @ {}".format(*extra))
        self.say(*(self.step() for _ in range(self.random.randint(0, 4))))

        miss = self.pick("axis", "swap", "after", "write", "escape") if self.chance(0.25) else None
        if miss == "swap" and self.square:
            self.say("s = s.transpose({}, {})".format(*self.random.sample(range(4), 2)))
        if miss == "write":
            self.say(
                self.pick(
                    "x0.mul_(2)", "x1.zero_()", "x2.add_(1)", "s[..., 0] = 0.5", f"x{len(self.inputs) - 1}.zero_()"
                )
            )
        dim, late = self.pick(-2, 1, 0) if miss == "axis" else -1, False
        form = self.random.randrange(6)
        if form < 3:
            self.say(self.pick(f"p = s.softmax({dim})", f"p = F.dropout(F.softmax(s, dim={dim}), 0.1, training=False)"))
        elif form == 3 and dim == -1:
            sink = f"{self.given(self.normal(self.h))}.view(1, -1, 1, 1).expand({self.b}, -1, {self.nq}, 1)"
            self.say(f"p = torch.cat([s, {sink}], -1).softmax(-1)[..., :-1]")
        else:
            late = self.chance(0.5) and dim == -1
            self.say(f"p = torch.exp(s - s.{self.pick(f'amax({dim}, True)', f'max({dim}, True)[0]')})")
            self.say(f"total = p.sum({dim}, keepdim=True)", "pass" if late else "p = p / total")
        if miss == "after":
            self.say(
                self.pick("p = p.tril()", "p = p * 2", "p = p.flip(-1)", "p = p.mT" if self.square else "p = p + 0.1")
            )
        self.product("o", "p", "v", "ij,jd->id")
        self.say("o = o / total" if late else "pass")
        result = self.pick(
            "o", "o.transpose(1, 2).flatten(2)", "o.contiguous().view(-1)", "o.permute(3, 0, 2, 1).clone()"
        )
        self.say(f"return {result}" + (f", {self.pick('p', 's')}" if miss == "escape" else ""))
        source = f"def attend({', '.join(self.inputs)}):\n" + "".join(f"    {line}\n" for line in self.lines)
        return Program(source, tuple(self.inputs.values()), miss is None)


def write(seed):
    return Writer(seed).program()
