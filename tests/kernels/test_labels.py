"""Over long sequences, the survey of a mask of equal labels looks only within the span of each."""

import pytest
import torch

from attnfuse.ir import labels
from attnfuse.ir.call import Summary
from attnfuse.ir.plan import SUMMARY_HEADER
from tests.kernels import steer
from tests.support import DEVICE, DTYPES, assert_trains, attention, description, grid, masked, qkv

SMALL = {"block_q": 16, "block_kv": 16}


def by_rows(scores, marks):
    return scores.masked_fill(marks[:, None, :, None] != marks[:, None, None], -torch.inf)


@pytest.fixture
def spanned(monkeypatch):
    """Every sequence is long. It gets the labels whose spans were found."""
    found, spans = [], labels.spans
    monkeypatch.setattr(labels, "LONG", 1)
    monkeypatch.setattr(labels, "spans", lambda x, dim: found.append(x) or spans(x, dim))
    return found


def test_spans():
    first, last = labels.spans(torch.tensor([[7, 7, -1, 7, 2], [0, 1, 1, 1, 0]], dtype=torch.int16).T, 0)
    assert first.T.tolist() == [[0, 0, 2, 0, 4], [0, 1, 1, 1, 0]]
    assert last.T.tolist() == [[3, 3, 2, 3, 4], [4, 3, 3, 3, 4]]


def test_runs():
    first, last = labels.runs(torch.tensor([[7, 7, -1, 7, 7], [0, 1, 1, 1, 2]]).T, 0)
    assert first.T.tolist() == [[0, 0, 2, 3, 3], [0, 1, 1, 1, 4]]
    assert last.T.tolist() == [[1, 1, 2, 4, 4], [0, 3, 3, 3, 4]]


@pytest.mark.parametrize("by_keys", [False, True])
def test_the_spans_and_runs_change_no_summary(monkeypatch, by_keys):
    marks = torch.tensor([0, 1, 0, 2, 3]).repeat_interleave(torch.tensor([50, 7, 61, 64, 41])).to(DEVICE)
    mask = description(masked(lambda i, j, x: (j <= i + 20) & (x[i] == x[j])), *qkv(1, 1, 223, 223), marks.cpu()).mask
    summary, shape = Summary(mask, (), 16, 16, by_keys), [1, 1, 223, 223]

    def lists():
        found = torch.ops.attnfuse.summary([marks], [], summary.text, shape, marks.device).view(14, -1).tolist()
        return [row[: SUMMARY_HEADER + row[0]] for row in found]

    plain = lists()
    monkeypatch.setattr(labels, "LONG", 1)
    assert labels.of(mask).alone and lists() == plain


def test_labels_that_come_again_and_differ_by_row(spanned):
    marks = torch.stack([torch.arange(70) // 20 % 3, -torch.arange(70) // 33]).to(DEVICE)
    assert_trains(attention(by_rows), *qkv(2, 1, 70, 70, 16, device=DEVICE), marks, kernel="flash", block_sizes=SMALL)
    assert spanned


def test_causal_documents_in_gluon(spanned, monkeypatch):
    steer.take_gluon(monkeypatch.setattr)
    args = *qkv(1, 1, 400, 400, 64, dtype=DTYPES[-1], device=DEVICE), (torch.arange(400, device=DEVICE) // 270).int()
    assert_trains(masked(lambda i, j, marks: (j <= i) & (marks[i] == marks[j])), *args, kernel="flash")
    assert spanned


@pytest.mark.parametrize(
    "seen",
    [
        lambda i, j, a, b: a[i] == b[j],
        lambda i, j, a, b: (a[i] == a[j]) | (j == 0),
        lambda i, j, a, b: a[i] == a[j // 2],
        lambda i, j, a, b: a[i] >= a[j],
    ],
)
def test_other_masks_have_no_spans(seen):
    fn = attention(lambda scores, *marks: scores.masked_fill(~seen(*grid(scores), *marks), -1e30))
    mask = description(fn, *qkv(1, 1, 6, 6), torch.arange(6) // 2, torch.arange(6) // 2).mask
    assert mask.keep is not None and labels.of(mask) is None
