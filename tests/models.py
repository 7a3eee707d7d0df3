"""Small transformers architectures whose attention is far from uniform, so that a wrong scale or mask shows."""

import torch
import transformers

_SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 48}
_TEXT = _SIZES | {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_MLA = _TEXT | {"num_key_value_heads": 4, "kv_lora_rank": 24, "q_lora_rank": 20, "first_k_dense_replace": 2}
_MLA |= {"qk_nope_head_dim": 14, "qk_rope_head_dim": 4, "v_head_dim": 10}
_INDEXED = _TEXT | {"num_hidden_layers": 1, "index_topk": 4, "index_n_heads": 8, "index_head_dim": 8}
_EXPERTS = {"moe_intermediate_size": 8, "num_experts_per_tok": 2, "_experts_implementation": "batched_mm"}
_DSA = _INDEXED | {"num_key_value_heads": 4, "kv_lora_rank": 24, "q_lora_rank": 20, "mlp_layer_types": ["dense"]}
_DSA |= {"qk_nope_head_dim": 14, "qk_rope_head_dim": 4, "v_head_dim": 10}
_V4 = {"head_dim": 16, "partial_rotary_factor": 0.25, "q_lora_rank": 20, "o_groups": 2, "o_lora_rank": 8}
_V4 |= {"layer_types": ["compressed_sparse_attention"], "sliding_window": 3, "index_topk": 2, "n_routed_experts": 4}
_V4 |= {"mlp_layer_types": ["moe"], "hc_mult": 2, "hc_sinkhorn_iters": 2}
_GLM5 = {"qk_rope_head_dim": 0, "layer_types": ["deepseek_sparse_attention"], "index_kpool": 2, "hc_sinkhorn_iters": 2}
_M3 = {"num_key_value_heads": 2, "head_dim": 8, "rotary_dim": 4, "dense_intermediate_size": 48, "index_n_heads": 2}
_M3 |= {"mlp_layer_types": ["dense"], "layer_types": ["minimax_m3_sparse"], "index_block_size": 3}
_M3 |= {"index_topk_blocks": 2}
_QWEN4 = {"num_hidden_layers": 1, "num_key_value_heads": 2, "head_dim": 8, "layer_types": ["qwen_sparse_attention"]}
_QWEN4 |= {"num_experts": 4, "shared_expert_intermediate_size": 8, "hc_lowrank": 4, "indexer_n_heads": 8}
_QWEN4 |= {"indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 4, "indexer_compress_ratio": 2}
_CONFIGS = {
    "axk2": ("AXK2ForCausalLM", _DSA),
    "deepseek_v32": ("DeepseekV32ForCausalLM", _DSA),
    "deepseek_v4": ("DeepseekV4ForCausalLM", _INDEXED | _EXPERTS | _V4),
    "glm5_next": ("Glm5NextTextModel", _DSA | _GLM5),
    "glm_moe_dsa": ("GlmMoeDsaForCausalLM", _DSA),
    "hy_v4": ("HYV4ForCausalLM", _DSA),
    "qwen4_exp": ("Qwen4ExpForCausalLM", _TEXT | _EXPERTS | _QWEN4),
    "minimax_m3_vl": ("MiniMaxM3VLForCausalLM", _INDEXED | _M3),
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
