"""Long waits say what they are doing."""

import time

import pytest
import torch

import attnfuse
from attnfuse.functional import flash_attn_func
from attnfuse.runtime import bind, trials, waits
from attnfuse.tools.progress import progress
from tests.support import DEVICE


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.delenv("ATTNFUSE_QUIET")
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.setattr(waits, "_FIRST", 0.0)
    monkeypatch.setattr(waits, "_accounts", {})


def wait(seconds=0.05):
    with waits.waiting("resting"):
        time.sleep(seconds)


def test_a_short_wait_is_silent_and_short_waits_add_up(monkeypatch, capsys):
    monkeypatch.setattr(waits, "_FIRST", 100.0)
    wait(0.01)
    assert capsys.readouterr() == ("", "") and waits._accounts["resting"].spent >= 0.01
    waits._accounts["resting"].spent = 100.0
    wait()
    wait()
    assert capsys.readouterr() == ("", "attnfuse: resting (100 s so far)\n")


def test_a_long_wait_speaks_again(monkeypatch, capsys):
    monkeypatch.setattr(waits, "_AGAIN", 0.01)
    wait(0.2)
    assert capsys.readouterr().err.count("resting") > 1


@pytest.mark.parametrize("variable", ["ATTNFUSE_QUIET", "RANK"])
def test_it_can_be_turned_off_and_only_the_first_rank_speaks(variable, monkeypatch, capsys):
    monkeypatch.setenv(variable, "1")
    wait()
    assert capsys.readouterr().err == ""


def test_a_commands_own_progress_line_stays_whole(capsys):
    with progress("working"):
        wait()
    assert "resting" not in capsys.readouterr().err
    wait()
    assert "resting" in capsys.readouterr().err


class Attention(torch.nn.Module):
    def forward(self, x):
        return (x @ x.mT).softmax(-1) @ x


def test_patching_matching_and_inductor_speak(monkeypatch, capsys):
    monkeypatch.setattr("attnfuse.rewriter.inductor.compile_graph", lambda module, *_: time.sleep(0.05) or module)
    model, x = attnfuse.patch(Attention(), kernel="reference"), torch.randn(2, 4, 8)
    torch.testing.assert_close(model(x), model(x))
    said = capsys.readouterr().err
    assert all(words in said for words in ("the patched modules", "finding the attention", "Inductor is compiling"))


def test_a_trial_speaks(monkeypatch, capsys):
    monkeypatch.setattr(trials, "_measure", lambda *_: time.sleep(0.05) or ())
    trials._attempt(trials.Question(None, None, None, {}, torch.device("cpu")), ("sdpa", "flash"))
    assert "timing close candidates" in capsys.readouterr().err


def test_only_a_kernels_first_call_speaks(monkeypatch, capsys):
    monkeypatch.setattr(waits, "_AGAIN", 0.001)
    bind.forget()
    q = torch.randn(1, 19, 3, 16, device=DEVICE)
    flash_attn_func(q, q, q, softcap=5.0)
    assert "preparing Triton kernels" in capsys.readouterr().err
    flash_attn_func(q, q, q, softcap=5.0)
    assert capsys.readouterr().err == ""
