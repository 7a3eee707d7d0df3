"""Exports are compiled with IREE, run on the CPU and compared with eager."""

import copy
import math
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import attnfuse
from attnfuse.mlir import export
from attnfuse.tools.cli import main
from tests.models import build, inputs
from tests.support import INF, attention, causal, grid, masked, qkv

pytest.importorskip("torch_mlir")
compiler, runtime = pytest.importorskip("iree.compiler"), pytest.importorskip("iree.runtime")

OPERATOR = "tm_tensor.attention"
SPELLINGS = {"linalg-on-tensors": OPERATOR, "torch": "torch.aten.scaled_dot_product_attention"}
SEQUENCES = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
sdpa = F.scaled_dot_product_attention


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def compiled(exported):
    flags = ["--iree-llvmcpu-target-cpu=generic"]
    binary = compiler.compile_str(str(exported), target_backends=["llvm-cpu"], input_type="torch", extra_args=flags)
    function = runtime.load_vm_flatbuffer(binary, driver="local-sync").main

    def run(*args, **kwargs):
        results = function(*(x.contiguous().numpy() for x in tensors((args, kwargs))))
        return [torch.tensor(x.to_host()) for x in tree_leaves(results)]

    return run


def assert_same(run, model, *args, **kwargs):
    torch.testing.assert_close(run(*args, **kwargs), tensors(model(*args, **kwargs)), rtol=0, atol=2e-5, equal_nan=True)


def assert_operators(exported, count, output_type="linalg-on-tensors"):
    assert str(exported).count(SPELLINGS[output_type]) == count
    assert [site.kernel for site in exported.report.sites if site.kernel] == [OPERATOR] * count
    assert "attnfuse" not in str(exported)


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm, self.mlp_norm = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU("tanh"), nn.Linear(2 * width, width))
        self.register_buffer("seen", torch.ones(1, 1, 80, 80).tril(), persistent=False)
        nn.init.normal_(self.qkv.weight, std=0.3)

    def forward(self, x):
        b, n, width = x.shape
        q, k, v = (y.view(b, n, self.heads, -1).transpose(1, 2) for y in self.qkv(self.norm(x)).split(width, 2))
        scores = (q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))).masked_fill(self.seen[:, :, :n, :n] == 0, -INF)
        x = x + self.out((scores.softmax(-1) @ v).transpose(1, 2).contiguous().view(b, n, width))
        return x + self.mlp(self.mlp_norm(x))


class GPT2(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.tokens, self.places = nn.Embedding(64, width), nn.Embedding(80, width)
        self.blocks = nn.Sequential(Block(width, 4), Block(width, 4), nn.LayerNorm(width))

    def forward(self, ids):
        return self.blocks(self.tokens(ids) + self.places(torch.arange(ids.shape[1]))) @ self.tokens.weight.T / 8


def test_hand_written_gpt2():
    model = GPT2()
    before = copy.deepcopy(model)
    exported = export(model, torch.randint(64, (2, 9)), dynamic_shapes=({0: Dim("batch"), 1: Dim("length", max=64)},))
    assert_operators(exported, 2)
    assert re.search(r"blocks\.\*\s+2\s+test_mlir.py:\d+\s+tm_tensor.attention", str(exported.report))
    assert exported.operation.verify()

    assert model.training and all(parameter.requires_grad for parameter in model.parameters())
    assert [vars(module).keys() for module in model.modules()] == [vars(module).keys() for module in before.modules()]
    assert not any(map(vars, [*model.parameters(), *model.buffers()]))
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)

    run = compiled(exported)
    for size in (3, 50), (1, 4):
        assert_same(run, model, torch.randint(64, size))


@pytest.mark.parametrize(
    ("name", "implementation", "output_type", "operators"),
    [
        ("llama", "eager", "linalg-on-tensors", 1),  # padded rows give the mean of v
        ("llama", "sdpa", "torch", 1),  # and here zeros
        ("gemma2", "eager", "linalg-on-tensors", 0),
    ],
)
def test_decoders_padded_on_the_left(name, implementation, output_type, operators):
    model = build(name, implementation, num_hidden_layers=1).model
    shapes = {"input_ids": SEQUENCES, "attention_mask": SEQUENCES, "use_cache": None}
    exported = export(model, **inputs(name), use_cache=False, output_type=output_type, dynamic_shapes=shapes)
    assert_operators(exported, operators, output_type)
    assert ["soft cap" in site.reason for site in exported.report.sites] == [name == "gemma2"]
    run = compiled(exported)
    for length, pads in (41, [0, 35, 3]), (5, [2]):
        keep = (torch.arange(length) >= torch.tensor(pads)[:, None]).long()
        assert_same(run, model, input_ids=torch.randint(2, 64, keep.shape), attention_mask=keep, use_cache=False)


def check_together(cases, *args, operators):
    """One export and one compilation serve all the cases."""

    def model(*args):
        return [case(*args) for case in cases]

    exported = export(model, *args)
    assert_operators(exported, operators)
    assert_same(compiled(exported), model, *args)
    return exported.report


def test_spellings_scales_groups_and_bands():
    def einsum(q, k, v):
        scores = torch.einsum("bgrid,bgjd->bgrji", q.unflatten(1, (2, 2)), k) * -0.7
        return torch.einsum("bgrji,bgjd->bigrd", scores.softmax(-2), v)

    def tiled_heads(q, k, v):
        return sdpa(q, k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1), scale=1.0)

    def alibi(scores):
        i, j = grid(scores)
        return scores - torch.arange(1, 5)[:, None, None] / 4 * (i - j).abs()

    cases = [
        einsum,
        tiled_heads,
        causal,
        partial(sdpa, is_causal=True, scale=0.9, enable_gqa=True),
        masked(lambda i, j: (j <= i + 2) & (j > i - 1)),
        attention(alibi),
        attention(lambda scores: scores * (1 + grid(scores)[0] / 3)),
    ]
    check_together(cases, *qkv(h=4, kv_heads=2, dv=6), operators=len(cases))


def test_rows_with_no_visible_key():
    def additive(fill):
        return lambda keep, bias: bias.masked_fill(~keep, fill)

    def added(mask):
        return attention(lambda scores, keep, bias: scores + mask(keep, bias))

    lowest = torch.finfo(torch.float32).min
    cases = [
        *(masked(lambda i, j, keep, bias: keep, fill) for fill in (-INF, "min", -1e4)),
        *(added(additive(fill)) for fill in (-INF, lowest)),
        added(lambda keep, bias: ~keep * -1e9 + (bias > 0) * -1e9),  # only the keys hidden once count in such a row
        attention(lambda scores, keep, bias: (scores + bias).masked_fill(~keep, -1e9)),
        lambda q, k, v, keep, bias: (q @ k.mT).masked_fill(~keep, -INF).softmax(-1).nan_to_num() @ v,
        lambda q, k, v, keep, bias: sdpa(q, k, v, keep),
        *(lambda q, k, v, *more, f=fill: sdpa(q, k, v, additive(f)(*more)) for fill in (-INF, lowest)),
    ]
    keep = torch.rand(2, 1, 5, 7) > 0.4
    keep[0, 0, 1] = keep[1, 0, 4] = False
    check_together(cases, *qkv(), keep, torch.randn(3, 5, 7), operators=len(cases))


def test_large_logits_reach_finite_fills_and_addends():
    def added(addend):
        return attention(lambda scores, keep: scores + ~keep * addend)

    def louder(case):
        return lambda q, k, v, keep: case(q * 2**20, k, v, keep)

    by_rows, by_keys = masked(lambda i, j, keep: keep, -1e4), masked(lambda i, j, keep: keep[:, :, :1], -1e4)
    cases = [by_rows, by_keys, added(-1e4), added(-1e9), louder(masked(lambda i, j, keep: j <= i, -1e9))]
    (q, k, v), keep = qkv(h=4, kv_heads=2, d=16), torch.rand(2, 1, 5, 7) > 0.6
    keep[0, 0, 1] = False
    check_together(cases, 128 * q, 128 * k, v, keep, operators=len(cases))


def test_garbage_in_unused_keys():
    (q, k, v), lengths = qkv(h=4, kv_heads=2), torch.tensor([3, 6])
    k[0, :, 3:], k[1, :, 6:] = math.nan, INF
    check_together([masked(lambda i, j, lengths: j < lengths[:, None, None, None])], q, k, v, lengths, operators=1)


def test_nan_reaches_only_the_rows_that_see_its_key():
    q, k, v = qkv(h=4, kv_heads=2)
    k[0, 0, 2, 1], k[1, 1, 6] = math.nan, INF  # no row sees the second
    k[1, 0, 3, 0], q[1, :2, 3:, 0] = INF, -1  # a score of -inf in the rows that see it
    check_together([causal, masked(lambda i, j: (j <= i) & (j > i - 2), "min")], q, k, v, operators=2)


def test_no_keys_do_not_crash_torch_mlir():
    assert_operators(export(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, *qkv(nk=0)), 0)


def test_the_others_are_decomposed_and_reported():
    def sink(q, k, v, keep, bias):
        scores = torch.cat([q @ k.mT, bias[..., :1].expand(2, -1, -1, -1)], -1)
        return scores.softmax(-1)[..., :-1] @ v

    def with_weights(q, k, v, keep, bias):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    cases = {
        "soft cap": attention(lambda scores, keep, bias: (scores.tanh() * 3).masked_fill(~keep, -INF)),
        "sink": sink,
        "used elsewhere": with_weights,
        "from key to key": attention(lambda scores, keep, bias: scores * bias),
        "by -100": attention(lambda scores, keep, bias: (scores - 99).masked_fill(~keep, -100.0)),
        "by -10000": attention(lambda scores, keep, bias: (scores + bias).masked_fill(~keep, -1e4)),
    }
    keep = torch.rand(2, 1, 5, 7) > 0.4
    keep[0, 0, 1] = False
    report = check_together(cases.values(), *qkv(), keep, torch.randn(3, 5, 7), operators=0)
    assert all(words in site.reason for words, site in zip(cases, report.sites, strict=True)), report
    assert str(report).endswith("6 looked at, 0 as one operator, 6 decomposed")


def test_torch_nn_modules():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
            self.attention = nn.MultiheadAttention(16, 4)

        def forward(self, x, *, padding):
            x = self.layer(x, src_key_padding_mask=padding).transpose(0, 1)
            return self.attention(x, x, x, key_padding_mask=padding)[0]

    def given(batch, length):
        return torch.randn(batch, length, 16), torch.arange(length) > torch.arange(batch)[:, None] + 1

    model, (x, padding) = Model().eval(), given(2, 5)
    exported = export(model, x, padding=padding, dynamic_shapes={"x": SEQUENCES, "padding": SEQUENCES})
    assert_operators(exported, 2)
    x, padding = given(3, 7)
    assert_same(compiled(exported), model, x, padding=padding)


def test_our_own_operators_are_written_out():
    flash = attnfuse.functional.flash_attn_func
    cases = [partial(flash, causal=True, softmax_scale=0.8), partial(flash, window_size=(2, 0), softcap=1.5)]
    check_together(cases, *(x.transpose(1, 2) for x in qkv(h=4, kv_heads=2, nq=7, nk=5)), operators=1)

    def ragged(x, offsets):
        return attnfuse.functional.flash_attn_varlen_func(x, x, x, offsets, offsets, 4, 4)

    with pytest.raises(ValueError, match="varlen batch"):
        export(ragged, torch.randn(6, 2, 8), torch.tensor([0, 2, 6], dtype=torch.int32))


def test_an_input_that_is_written_to_is_returned_last():
    def step(q, cache, new, at):
        cache.index_copy_(2, at, new)
        return sdpa(q, cache, cache, torch.arange(7) <= at[:, None])

    (q, cache, _), new, at = qkv(nq=1), torch.randn(2, 3, 1, 8), torch.tensor([4])
    exported = export(step, q, before := cache.clone(), new, at, output_type="torch")
    assert_operators(exported, 1, "torch")
    assert torch.equal(before, cache)
    found = compiled(exported)(q, before, new, at)
    torch.testing.assert_close(found, [step(q, cache, new, at), cache])


def test_state_is_refused():
    with pytest.raises(ValueError, match=r"writes to its own '(running_mean|num_batches_tracked)'"):
        export(nn.BatchNorm1d(3), torch.randn(4, 3))


def test_the_command(tmp_path, capsys):
    model = build("bert", num_hidden_layers=1)
    model.save_pretrained(tmp_path / "bert")
    assert main(["export", str(tmp_path / "bert"), "--dynamic", "--tokens", "6", "-o", str(tmp_path / "a.mlir")]) == 0
    out = capsys.readouterr().out
    assert "1 as one operator" in out and "main(input_ids: tensor<?x?xi64>, attention_mask: tensor<?x?xi64>)" in out
    assert_same(compiled((tmp_path / "a.mlir").read_text()), model, **inputs("bert", 9))


def test_the_command_writes_to_standard_output(capsys):
    assert main(["export", "--tokens", "4", "--output-type", "torch"]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("module") and out.count(SPELLINGS["torch"]) == 2
    assert "2 as one operator" in err and "looked at" not in out


FACTORIES = """
import torch

class Branches(torch.nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x

class Unlowered(torch.nn.Module):
    def forward(self, x):
        return torch.special.bessel_j0(x)

branches, unlowered = lambda: (Branches(), torch.ones(3)), lambda: (Unlowered(), torch.ones(3))
"""


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["unexported:branches"], "cannot export Branches: Could not guard on data-dependent"),
        (["unexported:unlowered"], "torch-mlir cannot lower the model to linalg-on-tensors"),
        (["./no/such/folder"], "cannot load the model"),
        (["-o", "no/such/folder/a.mlir"], "cannot write no/such/folder/a.mlir"),
        (["--dynamic", "--batch", "1"], "2 or more"),
    ],
)
def test_a_failed_command_gives_one_line_and_keeps_the_file(tmp_path, monkeypatch, capfd, argv, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "unexported.py").write_text(FACTORIES)
    (old := tmp_path / "a.mlir").write_text("old")
    assert main(["export", "-o", "a.mlir", *argv]) == 2
    out, err = capfd.readouterr()
    assert not out and len(err.splitlines()) == 1 and words in err
    assert old.read_text() == "old" and not list(tmp_path.glob(".attnfuse*"))
