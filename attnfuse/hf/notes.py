"""What the mask interface knew of a mask, and the attention function cannot tell from its values."""

from typing import Any, NamedTuple

from torch import Tensor


class Notes(NamedTuple):
    queries: int  # the rows that it was made with. A model may keep only the last of them
    unpadded: bool | Tensor  # "flash_attention_2" would have been given no mask
    filled: int | None = None  # of a causal mask: the keys up to the last query's own
    unsplit: bool = False  # the cache is empty, and transformers has not cut it into documents by the positions
    growing: bool = False  # the keys come from a cache that is longer at each step
    altered: bool = False  # the model made it from ours, so it may hold any addend
    sharded: bool = False  # it has the shape of one rank's tokens, and the parts and the notes of all


def noted(mask: Tensor, notes: Notes) -> Tensor:
    mask.attnfuse_notes = notes  # type: ignore[attr-defined]
    return mask


def notes_of(mask: Any) -> Notes | None:
    return getattr(mask, "attnfuse_notes", None)


def refusal(why: str) -> NotImplementedError:
    return NotImplementedError(f"attnfuse: under context parallelism or sequence parallelism, {why}")


def altered(notes: Notes) -> Notes:
    return Notes(notes.queries, notes.unpadded, notes.filled, notes.unsplit, notes.growing, True)
