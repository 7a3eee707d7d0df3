"""The first and last key of each query's document, from each of the ways to say where documents lie."""

import torch
from torch import Tensor


def from_labels(labels: Tensor) -> tuple[Tensor, Tensor]:
    """`labels` are [batch, tokens], and never fall along a row."""
    labels = labels.contiguous()
    return torch.searchsorted(labels, labels), torch.searchsorted(labels, labels, right=True) - 1


def from_offsets(of_queries: Tensor, of_keys: Tensor, batch: int, queries: int, keys: int) -> tuple[Tensor, Tensor]:
    """The offsets count through the rows of the batch, laid end to end."""
    tokens = torch.arange(batch * queries, device=of_queries.device).view(batch, queries)
    document = torch.searchsorted(of_queries[1:-1].long().contiguous(), tokens, right=True)
    before = torch.arange(batch, device=of_queries.device)[:, None] * keys
    return of_keys[document] - before, of_keys[document + 1] - before - 1
