"""Writes what happens around an attention, as Python source: writes, aliases, checkpoints and an order of calls.

A scenario defines `Layer`, and `run(layer, t)`, which draws its tensors from a `trials.Tape` and shows it its results.
`Layer` calls `attend`, which is `eager` in the oracle and, where the door is a function of ours, `ours` in the trial.
"""

import random
from dataclasses import dataclass
from textwrap import indent

import torch

from tests.support import DEVICE, GPU

COMPILED, CALLED = ("backend", "patch"), ("transformers", "functions")  # the doors
# Steps on the scores, or SDPA's arguments. Each is a kernel of its own, so they are few.
_STEPS = (
    "pass",
    "s = s.masked_fill(j > i, -inf)",
    "s = s.masked_fill(~keep, -inf)",
    "s = s + bias",
    "s = s.masked_fill(~keep, torch.finfo(s.dtype).min)",
    "s = s.masked_fill(j > i, -1e4)",
    "s = s + torch.where(j > i, -1e4, 0.0).to(s.dtype)",
    "s = s + (~keep).to(s.dtype) * -1e4",
    "s = s + (~keep).to(s.dtype) * -1e9",
    "s = torch.where(keep, s + bias, -inf)",
    "s = s + table[:, i - j + table.shape[1] // 2]",
)
_SDPA = "", ", is_causal=True", ", keep", ", bias"
# What a function is passed, and the same as a step on the scores.
_FLASH = (
    ("", "pass"),
    (", causal=True", "s = s.masked_fill(j > i + m - n, -inf)"),
    (", window_size=(5, 2)", "s = s.masked_fill((j < i + m - n - 5) | (j > i + m - n + 2), -inf)"),
    (", softcap=2.0", "s = torch.tanh(s / 2) * 2"),
)
_INTERFACE = (
    ("None, is_causal=False", "pass"),
    ("None, is_causal=True", "s = s.masked_fill(j > i, -inf)"),
    ("keep", "s = s.masked_fill(~keep, -inf)"),
    ("bias", "s = s + bias"),
    ("(~keep).to(q.dtype) * -1e4", "s = s + (~keep).to(s.dtype) * -1e4"),
    ("keep, position_bias=bias", "s = (s + bias).masked_fill(~keep, -inf)"),
)


@dataclass
class Scenario:
    door: str
    source: str
    options: dict | None  # of the backend or of `patch`. Only `then` counts for the other doors; None is no compiler
    device: str
    dtype: torch.dtype
    kernels: bool  # on a CPU, whether the interpreter stands in for a GPU
    budget: float = 1.0
    dropout: float = 0.0
    size: float = 1.0  # of q and k
    writes: bool = False
    must_fuse: bool = False

    def __str__(self):
        return "".join(f"# {name}: {value}\n" for name, value in vars(self).items() if name != "source") + self.source


def block(head, *lines):
    return f"{head}:\n" + indent("\n".join(line for line in lines if line) or "pass", "    ")


class Writer:
    """The seed settles the door and the kind of attention. The attempt settles the rest, which eager may refuse."""

    def __init__(self, seed, attempt):
        self.random = random.Random(seed)
        self.door = self.pick(*COMPILED, *CALLED, "backend")
        self.is_ours = self.door in CALLED
        self.plan()
        self.random = random.Random(f"{seed} {attempt}")
        self.writes = False

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *options):
        return self.random.choice(options)

    def plan(self):
        self.kind = "attention"
        if self.chance(0.3 if self.is_ours else 0.08):
            self.kind = "model" if self.door == "transformers" else "cache"
        table = {"functions": _FLASH, "transformers": _INTERFACE}.get(self.door)
        self.sdpa = table is None and self.chance(0.25)
        table = table or (_SDPA if self.sdpa else _STEPS)
        number = self.random.randrange(len(table))
        self.variant = table[number]
        self.strays = self.chance(0.4) and (self.kind == "cache" or "table" in self.variant)
        self.device = "cpu" if self.strays else DEVICE  # a device-side assertion would end the process
        on_gpu = self.device == "cuda"
        attends = self.kind == "attention"
        self.dropout = 0.25 * (attends and self.chance(0.6) and number < 3)
        large = attends and not self.dropout and self.chance(0.5 if "-1e" in str(self.variant) else 0.1)
        self.size = 64.0 if large else 1.0
        if on_gpu:
            self.dtype = (torch.bfloat16, torch.float16, torch.float32)[number % 3 if attends else 2]
        else:
            self.dtype = torch.float16 if attends and "-1e9" not in self.variant and self.chance(0.1) else torch.float32
        if large and self.dtype != torch.float16 and self.chance(0.3):
            self.size = 1024.0
        self.channels = 64 if on_gpu and self.dtype != torch.float32 else 16

        then = "inductor" if self.chance(0.06 if on_gpu else 0.01) and not self.strays else "aot_eager"
        self.options = {"then": "eager" if self.chance(0.15) else then}
        if self.is_ours:
            self.kernels = on_gpu or (not GPU and self.chance(0.6))
            self.options = self.options if (attends and self.chance(0.4)) or self.chance(0.1) else None
        else:
            ours = ("triton", "triton") if on_gpu or not GPU else ()
            self.options["kernel"] = self.pick("auto", "auto", "sdpa", "reference", *ours)
            self.kernels = self.options["kernel"] == "triton"
            if on_gpu and self.options["kernel"] == "sdpa":  # there it gives SDPA's own results for large logits
                self.size = 1.0
        priced = not self.is_ours and self.options["kernel"] == "auto"
        self.lengths = (48, 80, 1024) if on_gpu else (8, 200, 260, 300) if priced else (5, 8, 19, 35)

    def write(self, names, other):
        """One of the tensors `names` is written to, by some alias. `other` may be added to it."""
        self.writes = True
        name = self.pick(*names)
        alias = name + self.pick("", "", "", ".detach()", ".data", ".data")
        alias += self.pick("", "", "", ".transpose(0, -1)", "[0]", "[..., 1:, :]", f".view_as({name})")
        if name == "keep":
            line = self.pick(f"{alias}.fill_(True)", f"{alias}[..., 0] = True")
        else:
            line = self.pick(f"{alias}.mul_(2)", f"{alias}.neg_()", f"{alias}[..., 1, :] = 0", f"{alias}.add_(1)")
            line = f"{name} += {other}" if name == "out" and self.chance(0.3) else line
        return block("with torch.no_grad()", line) if self.chance(0.1) else line

    def maybe_write(self, probability, names, other="q"):
        return self.write(names, other) if self.chance(probability) else ""

    def by_hand(self, step, between=""):
        scale = self.channels**-0.5
        return [
            "k, v = (x.repeat_interleave(2, 1) for x in (k, v))" * self.grouped,
            "n, m = q.shape[2], k.shape[2]",
            "i, j = torch.arange(n, device=q.device)[:, None], torch.arange(m, device=q.device)",
            self.pick(
                f"s = q @ k.mT * {scale}",
                f"s = (q * {scale}) @ k.mT",
                f"s = torch.einsum('bhic,bhjc->bhij', q * 0.5, k * {2 * scale})",
            ),
            step,
            between,
            "w = F.dropout(s.softmax(-1), p)" if self.dropout else "w = s.softmax(-1)",
        ]

    def attends(self, operands):
        """The definitions of `eager` and `ours`."""
        head = "(q, k, v, qkv, keep, bias, table, p)"
        if self.sdpa:
            call = f"F.scaled_dot_product_attention(q, k, v{self.variant}, dropout_p=p, enable_gqa={self.grouped})"
            return [block(f"def eager{head}", f"return {call}")]
        if not self.is_ours:
            steps = self.by_hand(self.variant, self.maybe_write(0.07, operands))
            return [block(f"def eager{head}", *steps, "return w @ v")]
        given, step = self.variant
        result = "return held((w @ v).transpose(1, 2).contiguous(), *operands).transpose(1, 2)"
        eager = block(
            f"def eager{head}",
            "operands = q, k, v, *[bias][: bias is not None and bias.requires_grad]",
            *self.by_hand(step),
            result,
        )
        if self.door == "transformers":
            lines = [f"out, _ = interface(q, k, v, {given}, dropout=p)"]
        elif self.packed:
            lines = [f"out = flash_attn_qkvpacked_func(qkv, p{given})"]
        elif self.chance(0.3):
            lines = [
                "starts = [torch.arange(3, dtype=torch.int32, device=q.device) * x.shape[2] for x in (q, k)]",
                "tokens = [x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)]",
                f"out = flash_attn_varlen_func(*tokens, *starts, q.shape[2], k.shape[2], p{given})",
                "out = out.unflatten(0, (2, -1))",
            ]
        else:
            lines = [f"out = flash_attn_func(*(x.transpose(1, 2) for x in (q, k, v)), p{given})"]
        return [eager, block(f"def ours{head}", *lines, "return out.transpose(1, 2)")]

    def layer(self, operands):
        aliases = ["k = q", "v = k", "k = v = q", "q, k, v = torch.stack([q, k, v], 3).unbind(3)"]
        aliases += ["q, k, v = self.project(q).chunk(3, -1)"] * (self.size == 1) * 2
        before = self.pick("", "", "q, k, v = q.clone(), k.clone(), v.clone()", "q = q * self.weight")
        before = self.pick(*aliases) if self.square and self.chance(0.4) else before
        self.packed &= not before
        call = "attend, q, k, v, qkv, keep, bias, table, DROPOUT if self.training else 0.0"
        how = self.pick("use_reentrant=True", "use_reentrant=False", "use_reentrant=False, context_fn=selective")
        after = self.pick(
            *[""] * 4,
            "out = out.clone()",
            "out = out.contiguous()",
            "out = out.transpose(1, 2).contiguous().transpose(1, 2)",
            "out = out.reshape(-1).view_as(out)",
        )
        early, late = self.maybe_write(0.12, operands), self.maybe_write(0.35, ["out", "out", *operands], "q")
        also = self.pick(*["None"] * 6, "out", "out[0]", "out.detach()", "out.mT", "q", "k", "v[:, :, 1:]")
        if (
            also == "out.detach()" and (self.options or {}).get("then") == "inductor"
        ):  # which loses the gradient of `out`
            also = "out[0]"
        self.returns_alias = also != "None"
        forward = block(
            "def forward(self, q, k, v, qkv, keep, bias, table)",
            *(before, early),
            block("if self.checkpointed", f"out = checkpoint({call}, {how})"),
            block("else", f"out = {call.replace(', ', '(', 1)})"),
            after,
            "torch._dynamo.graph_break()" * (bool(late) and self.chance(0.2)),
            late,
            self.maybe_write(0.3 * bool(late), ["out", *operands]),
            f"return out, {also}",
        )
        d = self.channels
        init = (
            "super().__init__()",
            f"self.weight, self.project = nn.Parameter(torch.ones({d})), nn.Linear({d}, {3 * d})",
        )
        return block("class Layer(nn.Module)", "checkpointed = False", block("def __init__(self)", *init), forward)

    def operands(self, n, m):
        d, heads = self.channels, 1 if self.grouped else 2
        if self.layout == "buffer":
            lines = [
                f"qkv = t.operand(2, {n}, 3, 2, {d})",
                "q, k, v = (qkv[:, :, at].transpose(1, 2) for at in range(3))",
            ]
        elif self.layout == "overlap":
            lines = [f"x = t.operand(2, 2, {n + 2}, {d})", f"q, k, v = (x[:, :, at : at + {n}] for at in range(3))"]
        else:
            shape = "(2, {1}, {0}, {2}{3}).transpose(1, 2)" if self.layout == "tokens" else "(2, {0}, {1}, {2}{3})"
            sizes = ("q", 2, n), ("k", heads, m), ("v", heads, m)
            frozen = {self.frozen: ", grad=False"}
            lines = [f"{x} = t.operand" + shape.format(h, length, d, frozen.get(x, "")) for x, h, length in sizes]
            lines += [self.layout] * ("=" in self.layout)
        return [*lines, "v = t.gauged(v)" * bool(self.dropout)]

    def modes(self, first):
        """The lines before a call, the context that it runs in, and whether it has a backward."""
        lines = [self.pick("layer.eval()", "layer.train()", "layer.train()") * (not first and self.chance(0.4))]
        lines.append(f"layer.checkpointed = {self.chance(0.7)}" * self.chance(0.25))
        mode = self.pick("no_grad", "no_grad", "inference_mode") if self.chance(0.15 if first else 0.25) else ""
        return lines, f"with torch.{mode or 'enable_grad'}()", not mode

    def count(self):
        return self.pick(1, 1, 2, 2, 3, 4 if self.options is None else 2) + (self.door == "patch")

    def attention(self):
        step = self.variant if isinstance(self.variant, str) else self.variant[1]
        masks = [name for name in ("keep", "bias", "table") if name in step]
        self.square = self.chance(0.7)
        self.grouped = not self.square and self.chance(0.5)
        aliased = ("buffer", "buffer", "overlap", "k = q", "v = k", "k = v = q") * self.square
        self.layout = self.pick(*["heads", "tokens"] * 3, *aliased)
        self.frozen = self.pick(*[None] * 5, "q", "k", "v")
        self.packed = self.layout == "buffer" and self.door == "functions" and not self.dropout
        operands = ["q", "k", "v", *masks, *masks]
        layer = self.layer(operands)
        lines, later, count = ["qkv = keep = bias = table = None"], [], self.count()
        n, longest = None, max(self.lengths)
        for number in range(count):
            is_new = n is None or self.chance(0.4)
            if is_new:
                n = self.pick(*self.lengths)
                m = n if self.square else self.pick(*(length for length in self.lengths if length >= n))
            strays = self.strays and number == count - 1
            settings, context, trains = self.modes(number <= (self.door == "patch"))
            made = {
                "keep": f"keep = t.mask(2, 1, {n}, {m}, dead_rows={'-inf' not in step and not self.sdpa})",
                "bias": f"bias = t.bias(1, 2, {n}, {m}, grad={self.frozen is None})",
                "table": f"table = t.bias(2, {max(n, m) if strays else 2 * longest}, grad=True)",
            }
            again = not is_new and not strays and self.chance(0.6)  # the caller refills the masks of the last call
            self.writes |= again and bool(masks)
            refill = [f"t.refill({name}{self.pick('.detach()', '.data')})" for name in masks]
            call = f"layer(q, k, v, {'qkv' if self.packed else None}, keep, bias, table)"
            if self.chance(0.45 if self.dropout else 0.2):
                call = f"checkpoint({call[:-1].replace('(', ', ')}, use_reentrant={self.chance(0.6)})"
            body = [*self.operands(n, m), *(refill if again else [made[name] for name in masks])]
            if strays:
                body.append(block("with t.refusal()", call))
            else:
                written = ["out", "out", *operands, *["also"] * 2 * self.returns_alias]
                body += [
                    f"out, also = {call}",
                    self.maybe_write(0.4, written, "t.bias(*out.shape, grad=True)"),
                    self.maybe_write(0.1, written),
                    f"backward{number} = t.results(out, also, {', '.join(['q', 'k', 'v', *masks])})",
                ]
                later += [f"backward{number}()"] * trains
            lines += [f"t.call({number})", *settings, block(context, *body)]
            if self.chance(0.75) or number == count - 1:
                lines += self.random.sample(later, len(later))
                later = []
        return [*self.attends(operands), layer, block("def run(layer, t)", *lines)]

    def cache(self):
        """Decoding steps, each of which appends one key to a paged cache."""
        rotary = self.is_ours and self.chance(0.5)
        head = "(q, k, v, k_cache, v_cache, lengths, pages, cos, sin)"
        eager = block(
            f"def eager{head}",
            "q, k = (rotated(x, cos[lengths], sin[lengths]) for x in (q, k))" * rotary,
            "page = pages[torch.arange(2, device=q.device), lengths // 16]",
            "k_cache[page, lengths % 16], v_cache[page, lengths % 16] = k[:, 0], v[:, 0]",
            "keys, values = (x[pages].flatten(1, 2).transpose(1, 2) for x in (k_cache, v_cache))",
            "hidden = torch.arange(48, device=q.device) > lengths[:, None, None, None]",
            "s = (q.transpose(1, 2) @ keys.mT / 4).masked_fill(hidden, -inf)",
            "return (s.softmax(-1) @ values).transpose(1, 2)",
        )
        tables = ", cos, sin, rotary_interleaved=False" * rotary
        call = f"flash_attn_with_kvcache(q, k_cache, v_cache, k, v{tables}, cache_seqlens=lengths, block_table=pages)"
        late = self.pick(
            "", "", "lengths += 1", "k_cache.mul_(0.5)", "v_cache[:, 0] = 1", "out += q", "pages[:, 2] = 7"
        )
        forward = block(f"def forward(self, {head[1:]}", f"out = attend{head}", late, "return out")
        self.writes = True
        lines = [
            self.pick(
                "k_cache, v_cache = (t.bias(8, 16, 2, 16) for _ in range(2))",
                "k_cache, v_cache = t.bias(2, 8, 16, 2, 16)",
                "k_cache, v_cache = t.bias(8, 16, 2, 2, 16).unbind(2)",
            ),
            f"pages = t.integers([[5, 0, 3], [2, 6, {self.pick(1, -1)}]])  # no key lies in the last",
            f"lengths = t.integers([{self.random.randrange(22)}, {self.random.randrange(4)}])",
            "cos, sin = t.bias(2, 64, 8)",
        ]
        step = [
            self.pick(
                "q, k, v = (t.bias(2, 1, 2, 16) for _ in range(3))", "q, k, v = t.bias(2, 1, 3, 2, 16).unbind(2)"
            ),
            self.pick("", "", "k = q", "v = k"),
        ]
        between = self.pick("", "pages.data[0, :2] = pages[0, :2].flip(0)", "k_cache.data.neg_()", "out.zero_()")
        steps = 20 if self.options is None and self.chance(0.3) else self.count() + 1  # the 17th is replayed
        results = f"out = layer{head}", "t.results(out, None, k_cache, v_cache, lengths)", between
        results += ("lengths += 1" * (late != "lengths += 1"),)
        lines.append(block(f"for number in range({steps})", "t.call(number)", *step, *results))
        if self.strays:
            faults = ["pages[0] = 8", "pages[1, 0] = 100", "lengths[0] = 48", *["cos, sin = cos[:1], sin[:1]"] * rotary]
            lines += [self.pick(*faults), block("with t.refusal()", f"layer{head}")]
        run = block(f"with torch.{self.pick('no_grad', 'inference_mode')}()", *lines)
        ours = [block(f"def ours{head}", f"return {call}")] * self.is_ours
        return [eager, *ours, block("class Layer(nn.Module)", forward), block("def run(layer, t)", run)]

    def model(self):
        """A model of transformers, under its own checkpointing."""
        name = self.pick("llama", "mistral", "gemma2", "gpt2", "bert")
        still = ", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0" * (name == "bert")
        layer = block(
            "class Layer(nn.Module)",
            block("def __init__(self)", "super().__init__()", f"self.model = build({name!r}, IMPLEMENTATION{still})"),
            block(
                "def forward(self, x, keep)",
                "return self.model.base_model(inputs_embeds=x, attention_mask=keep, use_cache=False)[0]",
            ),
        )
        lines, later, n, count = ["layer.train()"], [], None, self.count()
        for number in range(count):
            is_new = n is None or self.chance(0.5)
            n = self.pick(*self.lengths[:2]) if is_new else n
            settings, context, trains = self.modes(number == 0)
            switch = f"layer.model.gradient_checkpointing_enable(dict(use_reentrant={self.chance(0.5)}))"
            switch = self.pick(switch, switch, "layer.model.gradient_checkpointing_disable()")
            padded = f"t.integers([[1] * {n}, [1] * {(cut := self.random.randint(1, n))} + [0] * {n - cut}])"
            body = [
                f"x = t.operand(2, {n}, 32)",
                f"keep = {padded}{self.pick('.long()', '.bool()')}" if is_new else f"keep.data.copy_({padded})",
                "out = layer(x, keep)",
                self.maybe_write(0.5, ["keep", "keep", "out", "x"], "x"),
                f"backward{number} = t.results(out, None, x, keep)",
            ]
            later += [f"backward{number}()"] * trains
            lines += [f"t.call({number})", settings[0], switch * self.chance(0.5), block(context, *body)]
            if self.chance(0.6) or number == count - 1:
                lines += self.random.sample(later, len(later))
                later = []
        return [layer, block("def run(layer, t)", *lines)]

    def scenario(self):
        source = "\n\n".join(getattr(self, self.kind)()) + "\n"
        budget = self.pick(0.0, 0.5) if self.options and self.chance(0.35 if self.dropout else 0.1) else 1.0
        forced = not self.is_ours and self.options["kernel"] in ("reference", "triton")
        must_fuse = forced and self.kind == "attention" and not self.writes and not self.strays
        how = self.options, self.device, self.dtype, self.kernels, budget, self.dropout, self.size
        return Scenario(self.door, source, *how, self.writes, must_fuse)


def write(seed, attempt):
    return Writer(seed, attempt).scenario()
