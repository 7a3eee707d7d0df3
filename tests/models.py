"""Small transformers architectures whose attention is far from uniform, so that a wrong scale or mask shows."""

import torch
import transformers

_SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 48}
_TEXT = _SIZES | {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_MLA = _TEXT | {"num_key_value_heads": 4, "kv_lora_rank": 24, "q_lora_rank": 20, "first_k_dense_replace": 2}
_MLA |= {"qk_nope_head_dim": 14, "qk_rope_head_dim": 4, "v_head_dim": 10}
_CONFIGS = {
    "deepseek_v2": ("DeepseekV2ForCausalLM", _MLA),
    "deepseek_v3": ("DeepseekV3ForCausalLM", _MLA),
    "llama": ("LlamaForCausalLM", _TEXT | {"num_key_value_heads": 2}),
    "mistral": ("MistralForCausalLM", _TEXT | {"num_key_value_heads": 2, "sliding_window": 6}),
    "gemma2": ("Gemma2ForCausalLM", _TEXT | {"num_key_value_heads": 2, "head_dim": 8, "attn_logit_softcapping": 2.0}),
    "gpt2": ("GPT2LMHeadModel", _TEXT | {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}),
    "bloom": ("BloomForCausalLM", _TEXT),
    "bert": ("BertModel", _TEXT),
    "t5": ("T5EncoderModel", _TEXT | {"d_kv": 8, "d_ff": 48}),
    "vit": ("ViTModel", _SIZES | {"image_size": 16, "patch_size": 4}),
}


def build(name, implementation="eager", device="cpu", **changes):
    class_name, config = _CONFIGS[name]
    cls = getattr(transformers, class_name)
    model = cls._from_config(cls.config_class(**config | changes), attn_implementation=implementation)
    for parameter in model.parameters():
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=0.2)
    return model.eval().to(device)


def inputs(name, length=12, device="cpu"):
    """Decoders are padded on the left, so their first rows see no key."""
    if name == "vit":
        return {"pixel_values": torch.randn(2, 3, 16, 16, device=device)}
    keep = torch.arange(length) >= torch.tensor([[0], [4]])
    ids = torch.randint(2, 64, (2, length), device=device)
    return {"input_ids": ids, "attention_mask": (keep.flip(1) if name in ("bert", "t5") else keep).long().to(device)}
