"""Tells by its name whether an operator or a kernel that has no performance model computes attention."""

import re
from functools import lru_cache

# Only SDPA's math path and eager FlexAttention call it. Under inference_mode, the latter leaves no other mark.
SAFE_SOFTMAX = "aten::_safe_softmax"
_WORDS = re.compile(
    r"attn(?!fuse)|attention|fmha|sdpa|flash_?(fwd|bwd|mla|decod)|flex_decoding|(prefill|decode)With\w*KV"
    r"|(?<![a-z])m[hlq]a(?![a-z])|attnfuse(::|_)(flash|split_kv|backward|latent|reference|on_cpu|attend)",
    re.IGNORECASE,
)
# Inductor names a kernel after all the operators near it. Of what it generates, only Flex's template is attention.
_INDUCTOR = re.compile(r"(triton_\w{3}|cpp)_fused_")
_FLEX = re.compile(r"(triton_tem|cpp)_fused_\w*flex_")
# SDPA and autograd's own nodes only pass the work on to another operator.
_RELAYS = re.compile(r"aten::scaled_dot_product_attention|\w+Backward\d+|.* .*")


@lru_cache(maxsize=4096)
def kernel(name: str) -> str | None:
    """Returns the identifier in a kernel's name that suggests attention, less any serial number, or None.

    A C++ kernel's name holds many identifiers.
    """
    if _INDUCTOR.search(name) and not _FLEX.search(name):
        return None
    found = next(filter(_WORDS.search, re.findall(r"[\w:.]+", name[:1000])), None)
    return found and re.sub(r"(?<=\w)_\d+$", "", found)[:200]


@lru_cache(maxsize=4096)
def operator(name: str) -> str | None:
    if _RELAYS.fullmatch(name) or not (name == SAFE_SOFTMAX or kernel(name)):
        return None
    return kernel(name) if _INDUCTOR.search(name) else name[:200]
