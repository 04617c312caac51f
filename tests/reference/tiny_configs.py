"""Each family's config.json, at small dimensions."""

import random
from collections.abc import Callable
from typing import Any

from tiny_tokenizer import END_OF_TEXT, END_OF_TURN, VOCAB_SIZE

Json = dict[str, Any]

FP8_BLOCK = 128


class Sizes:
    """Picks dimensions: the first option for variant 0, a seeded draw for any other."""

    def __init__(self, family: str, variant: int) -> None:
        self.rng = random.Random(f"{family}/{variant}") if variant else None

    def __call__(self, *options: Any) -> Any:
        return self.rng.choice(options) if self.rng else options[0]


def base_config(model_type: str, architecture: str) -> Json:
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "vocab_size": VOCAB_SIZE,
        "eos_token_id": END_OF_TURN,
        "hidden_act": "silu",
        "max_position_embeddings": 1024,
        "tie_word_embeddings": False,
        "use_cache": True,
    }


def gqa_config(pick: Sizes, model_type: str, architecture: str) -> Json:
    """Keys shared by Llama and Qwen, in the transformers 4 spelling of their releases."""
    heads, kv_heads, head_dim = pick((6, 2, 32), (4, 2, 64), (9, 3, 32), (10, 2, 32))
    return base_config(model_type, architecture) | {
        "bos_token_id": END_OF_TEXT,
        "torch_dtype": "bfloat16",
        "hidden_size": heads * head_dim,
        "intermediate_size": pick(352, 160, 224, 288),
        "num_hidden_layers": pick(3, 2, 4),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "rms_norm_eps": 1e-6,
        "rope_theta": pick(1_000_000.0, 50_000.0, 200_000.0),
        "rope_scaling": None,
    }


def llama_config(pick: Sizes) -> Json:
    return gqa_config(pick, "llama", "LlamaForCausalLM") | {
        "attention_bias": False,
        "mlp_bias": False,
        "rms_norm_eps": 1e-5,
        "rope_theta": pick(500_000.0, 20_000.0, 100_000.0),
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": pick(8.0, 16.0, 32.0),
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": pick(128, 64, 96),
        },
    }


def mistral_config(pick: Sizes) -> Json:
    config = gqa_config(pick, "mistral", "MistralForCausalLM")
    del config["rope_scaling"]
    return config | {
        "hidden_size": pick(96, 160),
        "intermediate_size": pick(160, 224),
        "num_attention_heads": pick(4, 6),
        "num_key_value_heads": 2,
        "head_dim": pick(64, 32),
        "rms_norm_eps": 1e-5,
        "sliding_window": pick(37, 1, 64, 130),
    }


def ministral_config(pick: Sizes) -> Json:
    """Windows beside full layers. No release of this family has GeGLU, but its code allows it."""
    config = mistral_config(pick)
    return config | {
        "architectures": ["MinistralForCausalLM"],
        "model_type": "ministral",
        "hidden_act": "gelu_pytorch_tanh",
        "sliding_window": pick(16, 2, 33, 257),
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_hidden_layers": 4,
    }


def gemma2_config(pick: Sizes) -> Json:
    """The caps are low enough to bite. No release has linear rope, but its code allows it."""
    config = mistral_config(pick)
    del config["hidden_act"]
    return config | {
        "architectures": ["Gemma2ForCausalLM"],
        "model_type": "gemma2",
        "hidden_size": pick(64, 96),
        "intermediate_size": pick(64, 96),
        "num_hidden_layers": 2,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": pick(24, 40),
        "attn_logit_softcapping": pick(3.0, 2.0),
        "final_logit_softcapping": pick(6.0, 8.0),
        "rope_scaling": {"rope_type": "linear", "factor": pick(4.0, 8.0)},
    }


def qwen2_config(pick: Sizes) -> Json:
    # Releases name a window and switch it off; this one is short enough to notice.
    config = gqa_config(pick, "qwen2", "Qwen2ForCausalLM")
    return config | {
        "tie_word_embeddings": True,
        "sliding_window": 32,
        "use_sliding_window": False,
        "max_window_layers": config["num_hidden_layers"] - 1,
    }


def qwen2_yarn_config(pick: Sizes) -> Json:
    factor, original_length = pick((4.0, 256), (8.0, 128), (3.0, 320))
    return qwen2_config(pick) | {
        "max_position_embeddings": int(factor * original_length),
        "rope_scaling": {
            "type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": original_length,
        },
    }


def qwen3_config(pick: Sizes) -> Json:
    heads, kv_heads, head_dim = pick((4, 2, 128), (6, 2, 64), (6, 3, 96), (8, 2, 64))
    return gqa_config(pick, "qwen3", "Qwen3ForCausalLM") | {
        "hidden_size": pick(160, 96, 224),
        "intermediate_size": pick(224, 160, 288),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "attention_bias": False,
        "sliding_window": None,
        "use_sliding_window": False,
    }


def qwen3_moe_config(pick: Sizes) -> Json:
    heads, kv_heads = pick((4, 2), (6, 2), (6, 3))
    return qwen3_config(pick) | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "hidden_size": pick(96, 128, 160),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 64,
        "num_experts": pick(12, 10, 16),
        "num_experts_per_tok": pick(4, 3, 5),
        "moe_intermediate_size": pick(96, 32, 64),
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    }


def glm_moe_dsa_config(pick: Sizes) -> Json:
    """The keys of GLM-5.2 and 5.3, in their transformers 5 spelling."""
    layers, period, offset = pick((5, 3, 1), (5, 2, 2), (4, 2, 1))
    dense_layers = pick(1, 2)
    heads = pick(4, 2, 3)
    nope_dim, rope_dim = pick(64, 96), 32
    return base_config("glm_moe_dsa", "GlmMoeDsaForCausalLM") | {
        "dtype": "bfloat16",
        "eos_token_id": [END_OF_TEXT, END_OF_TURN],
        "pad_token_id": END_OF_TEXT,
        "hidden_size": pick(96, 128, 160),
        "intermediate_size": pick(160, 96, 224),
        "num_hidden_layers": layers,
        "num_nextn_predict_layers": 1,
        "rms_norm_eps": 1e-5,
        "attention_bias": False,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "q_lora_rank": pick(64, 32, 96),
        "kv_lora_rank": pick(128, 64, 96),
        "head_dim": nope_dim,
        "qk_head_dim": nope_dim + rope_dim,
        "qk_nope_head_dim": nope_dim,
        "qk_rope_head_dim": rope_dim,
        "v_head_dim": pick(32, 64, 96),
        "rope_interleave": True,
        "rope_parameters": {"rope_theta": pick(8_000_000, 50_000), "rope_type": "default"},
        # With few heads, ReLU makes many index scores exactly zero, and top-k ambiguous.
        "index_n_heads": 16,
        "index_head_dim": pick(64, 96),
        "index_topk": pick(32, 40, 48),
        "index_topk_freq": period,
        "index_skip_topk_offset": offset,
        "index_topk_pattern": None,
        "index_share_for_mtp_iteration": True,
        "indexer_rope_interleave": True,
        "indexer_types": [
            "shared" if layer >= offset and (layer - offset + 1) % period else "full"
            for layer in range(layers)
        ],
        "first_k_dense_replace": dense_layers,
        "mlp_layer_types": ["dense"] * dense_layers + ["sparse"] * (layers - dense_layers),
        "moe_layer_freq": 1,
        "moe_intermediate_size": 32,
        "moe_router_dtype": "float32",
        "n_routed_experts": pick(8, 6, 10),
        "n_shared_experts": 1,
        "num_experts_per_tok": pick(3, 4),
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    }


def glm_fp8_config(pick: Sizes) -> Json:
    """Every quantised matrix has several blocks and a partial one, and heads straddle blocks."""
    nope_dim = pick(96, 160)
    return glm_moe_dsa_config(pick) | {
        "hidden_size": 160,
        "intermediate_size": pick(288, 160, 224),
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "q_lora_rank": 160,
        "kv_lora_rank": pick(160, 192),
        "head_dim": nope_dim,
        "qk_head_dim": nope_dim + 32,
        "qk_nope_head_dim": nope_dim,
        "v_head_dim": pick(96, 160),
        "index_head_dim": 64,
        "index_topk_freq": 2,
        "index_skip_topk_offset": 1,
        "indexer_types": ["full", "shared", "full"],
        "first_k_dense_replace": 1,
        "mlp_layer_types": ["dense", "sparse", "sparse"],
        "moe_intermediate_size": 160,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "quantization_config": {
            "activation_scheme": "dynamic",
            "fmt": "e4m3",
            "quant_method": "fp8",
            "weight_block_size": [FP8_BLOCK, FP8_BLOCK],
        },
    }


FAMILIES: dict[str, Callable[[Sizes], Json]] = {
    "llama": llama_config,
    "mistral": mistral_config,
    "ministral": ministral_config,
    "gemma2": gemma2_config,
    "qwen2": qwen2_config,
    "qwen2_yarn": qwen2_yarn_config,
    "qwen3": qwen3_config,
    "qwen3_moe": qwen3_moe_config,
    "glm_moe_dsa": glm_moe_dsa_config,
    "glm_fp8": glm_fp8_config,
}
