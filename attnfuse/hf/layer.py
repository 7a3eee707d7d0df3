"""One layer's attention, with transformers' conventions resolved."""

from typing import NamedTuple

import torch
from torch import Tensor

from attnfuse.hf.visible import Visible

Shape = tuple[int, ...]  # of the scores: batch, heads, queries, keys


class Registered:
    """What `register_transformers` was told."""

    quantises = False


class Numbers(NamedTuple):
    scale: float
    softcap: float  # 0 for none
    dropout: float
    growing: bool  # each step brings a new count of keys
    additive: bool  # a row whose keys are all hidden gets what eager attention's additions give it, and not zeros
    quantises: bool = False  # as `Pins` has it


class Layer(NamedTuple):
    """softmax(cap(q . k * scale) + bias) @ v over the visible keys and the sink."""

    q: Tensor  # [batch, heads, queries, channels]
    k: Tensor  # [batch, kv heads, keys, channels], as is v
    v: Tensor
    visible: Visible
    bias: Tensor | None  # these two have rank 4, and broadcast to the scores and to one column of them
    sink: Tensor | None
    numbers: Numbers

    @property
    def trains(self) -> bool:
        learned = self.q, self.k, self.v, self.bias, self.sink
        return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in learned)

    @property
    def suits_sdpa(self) -> bool:
        return self.sink is None and not self.numbers.softcap and self.numbers.scale > 0
