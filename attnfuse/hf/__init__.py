"""`attn_implementation="attnfuse"`, through transformers' attention and mask interfaces."""

NAME = "attnfuse"


def register_transformers(precision: str | None = None) -> None:
    """Lets transformers models take `attn_implementation="attnfuse"`.

    Attention then runs in the fused kernels with no `torch.compile`, or in PyTorch's SDPA where that is predicted to
    be faster. Padding, windows, soft caps, sinks, biases and packed documents are all served, with gradients. A packed
    row is split where "eager", "sdpa" or "flash_attention_2" would split it. Left padding gives zeros, as under "sdpa".
    `generate_batch` runs on the paged kernels, and a vision tower makes one call for all its windows or images.

    Call it before the model is loaded, or before `model.set_attn_implementation("attnfuse")`. It changes no model that
    does not ask for it, and calling it again is harmless.

    Args:
        precision: `"fp8"` lets the interface [quantise](options.md#fp8), until the next call of this function.

    Raises:
        ImportError: If transformers 5.17 or later is not installed.
    """
    try:
        import transformers
    except ImportError as error:
        raise ImportError(_needs("which cannot be imported")) from error
    if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 17):
        raise ImportError(_needs(f"and found {transformers.__version__}"))
    from attnfuse.functional.arguments import quantises
    from attnfuse.hf import batching, layer, towers
    from attnfuse.hf.interface import attention
    from attnfuse.hf.masks import make_mask

    layer.Registered.quantises = quantises(precision)
    for name in (NAME, *batching.PREFIXED):
        transformers.AttentionInterface.register(name, attention)
    transformers.AttentionMaskInterface.register(NAME, make_mask)
    batching.admit()
    towers.watch()


def _needs(problem: str) -> str:
    return (
        f"attnfuse.register_transformers needs transformers 5.17 or later, {problem}: "
        'pip install "attnfuse[transformers]"'
    )
