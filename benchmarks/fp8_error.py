"""Prints the error of `precision="fp8"`. With no GPU, the reference's model of the roundings stands for the kernels."""

import argparse
import math
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F

import attnfuse
from benchmarks.timing import error

_GPU = torch.cuda.is_available()
_TOKENS, _TEXTS = 1024, 8


def in_fp8(fn: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """It is checked on `args` that every site is quantised."""
    options = {"kernel": "flash" if _GPU else "reference", "precision": "fp8"}
    if {site.precision for site in attnfuse.explain(fn, **options)(*args).sites} != {"fp8"}:
        raise SystemExit("not every site was quantised")
    return torch.compile(fn, backend=attnfuse.backend(then="eager", **options), dynamic=False)


def pair(queries: int, keys: int, outliers: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Ours, and the result in fp64. So many of the elements get a further term with a deviation of 10."""
    draws = (torch.randn(1, 4, n, 128, device="cuda" if _GPU else "cpu") for n in (queries, keys, keys))
    args = [(x + 10 * torch.randn_like(x) * (torch.rand_like(x) < outliers)).half() for x in draws]
    sdpa = F.scaled_dot_product_attention
    return in_fp8(sdpa, *args)(*args), sdpa(*(x.double() for x in args))


def perplexities(name: str) -> tuple[float, float]:
    """In bf16 and with FP8, on Python's language reference. A text this short is quantised only by the reference."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    text = " ".join(" ".join(topics.values()).split())
    texts = torch.tensor(AutoTokenizer.from_pretrained(name)(text[: 8 * _TOKENS * _TEXTS]).input_ids)
    texts = texts[: _TOKENS * _TEXTS].view(_TEXTS, 1, _TOKENS)

    def loss(ids: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(model(ids, use_cache=False).logits[0, :-1].float(), ids[0, 1:])

    plain, rounded = (math.exp(sum(fn(ids).item() for ids in texts) / _TEXTS) for fn in (loss, in_fp8(loss, texts[0])))
    return plain, rounded


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fp8_error", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help="language models to score; needs a CPU run")
    models = parser.parse_args().models
    if models and _GPU:
        parser.error("perplexities go by the reference; run with CUDA_VISIBLE_DEVICES=")
    torch.manual_seed(0)
    got, want = pair(4096, 4096, 1e-3)
    print(f"RMSE with 0.1% of outliers, 4k keys: {(got - want).square().mean().sqrt():.2e}")
    for keys in 1 << 13, 1 << 17:
        print(f"Relative error, {keys >> 10}k keys: {error(*pair(4096 if _GPU else 256, keys, 0)):.4f}")
    for name in models:
        plain, rounded = perplexities(name)
        print(f"Perplexity of {name}: {plain:.3f} in bf16, {rounded:.3f} with FP8 ({rounded / plain - 1:+.2%})")


if __name__ == "__main__":
    main()
