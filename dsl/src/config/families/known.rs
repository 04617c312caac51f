//! The families that `import` knows, as transformers 5.27 implements them.

use serde_json::{Value, json};

use super::super::file::{Config, count};
use super::Trait::*;
use super::{Family, Names, Reading, Window, Wrapper};
use crate::model::{Pairing, Routing};

pub(super) const LLAMA: Family = Family {
    model_type: "llama",
    class: "LlamaForCausalLM",
    traits: &[],
    defaults: || Value::Null,
    moved: &[],
    pattern: None,
    epsilon: 1e-6,
    head_dim: None,
    kv_heads_are_heads: true,
    window: Window::Never,
    indexer_pairing: None,
    routing: Routing::Softmax,
    is_dense: |_, _| Ok(true),
    names: &[],
    predictor: None,
    wrapper: None,
};

const MISTRAL: Family = Family {
    model_type: "mistral",
    class: "MistralForCausalLM",
    kv_heads_are_heads: false,
    window: Window::Always(Some(4_096)),
    ..LLAMA
};

const QWEN2: Family = Family {
    model_type: "qwen2",
    class: "Qwen2ForCausalLM",
    traits: &[QkvBias, NoOutputBias],
    kv_heads_are_heads: false,
    window: Window::Switched,
    ..LLAMA
};

const QWEN3: Family = Family {
    model_type: "qwen3",
    class: "Qwen3ForCausalLM",
    traits: &[QkNorm],
    head_dim: Some(128),
    ..QWEN2
};

const QWEN3_5: Family = Family {
    model_type: "qwen3_5_text",
    class: "Qwen3_5ForCausalLM",
    traits: &[GainsFromOne, QkNorm, GatedAttention, NormalisedExperts, GatedSharedExpert],
    defaults: || json!({ "partial_rotary_factor": 0.25, "shared_expert_intermediate_size": 512 }),
    pattern: Some(("linear_attention", "full_attention_interval", 4)),
    head_dim: Some(256),
    predictor: Some("mtp.*"),
    ..QWEN3
};

pub(super) const LATENT_EPSILON: f64 = 1e-5;

const DEEPSEEK: Family = Family {
    model_type: "deepseek_v3",
    class: "DeepseekV3ForCausalLM",
    traits: &[Latent],
    defaults: || json!({ "n_group": 8, "topk_group": 4, "rope_interleave": true, "norm_topk_prob": true }),
    routing: Routing::BiasedSigmoid,
    is_dense: first_are_dense,
    ..LLAMA
};

const GEMMA2: Family = Family {
    model_type: "gemma2",
    class: "Gemma2ForCausalLM",
    traits: &[GainsFromOne, ScaledEmbedding, OutputNorms],
    defaults: || {
        gemma(json!({
            "vocab_size": 256_000, "max_position_embeddings": 8_192, "query_pre_attn_scalar": 256,
            "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0,
        }))
    },
    pattern: Some(("sliding_attention", "", 2)),
    kv_heads_are_heads: false,
    window: Window::Always(Some(4_096)),
    names: &[("ffn_norm", "{model}.layers.{layer}.pre_feedforward_layernorm")],
    ..LLAMA
};

/// Where experts are as wide as a dense block would be.
const ONE_WIDTH: (&str, &str, &str) = ("", "moe_intermediate_size", "intermediate_size");
const FULL_ROPE: (&str, &str, &str) =
    ("full_attention", "rope_parameters", "rope_parameters.full_attention");
const SLIDING_ROPE: (&str, &str, &str) =
    ("sliding_attention", "rope_parameters", "rope_parameters.sliding_attention");

pub(super) const STACKS: Names = &[
    ("stacked_gate_up", "{model}.layers.{layer}.mlp.experts.gate_up_proj"),
    ("stacked_down", "{model}.layers.{layer}.mlp.experts.down_proj"),
];

pub(super) const FAMILIES: &[Family] = &[
    LLAMA,
    MISTRAL,
    Family { model_type: "ministral", class: "MinistralForCausalLM", ..MISTRAL },
    Family {
        model_type: "mixtral",
        class: "MixtralForCausalLM",
        traits: &[NormalisedExperts],
        defaults: || json!({ "rope_theta": 1e6 }),
        moved: &[ONE_WIDTH],
        epsilon: 1e-5,
        window: Window::Always(None),
        is_dense: |_, _| Ok(false),
        names: &[
            ("router", "{model}.layers.{layer}.block_sparse_moe.gate"),
            ("expert_gate", "{model}.layers.{layer}.block_sparse_moe.experts.{expert}.w1"),
            ("expert_up", "{model}.layers.{layer}.block_sparse_moe.experts.{expert}.w3"),
            ("expert_down", "{model}.layers.{layer}.block_sparse_moe.experts.{expert}.w2"),
        ],
        ..MISTRAL
    },
    Family {
        model_type: "phi3",
        class: "Phi3ForCausalLM",
        traits: &[OnlyLongRope],
        defaults: || json!({ "partial_rotary_factor": null, "original_max_position_embeddings": 4_096 }),
        epsilon: 1e-5,
        window: Window::Always(None),
        names: &[
            ("query_key_value", "{model}.layers.{layer}.self_attn.qkv_proj"),
            ("gate_up", "{model}.layers.{layer}.mlp.gate_up_proj"),
        ],
        ..LLAMA
    },
    QWEN2,
    Family {
        model_type: "mimo",
        class: "MiMoForCausalLM",
        predictor: Some("model.mtp_layers.*"),
        ..QWEN2
    },
    QWEN3,
    Family { model_type: "qwen3_vl_text", defaults: || json!({ "rope_theta": 500_000 }), ..QWEN3 },
    Family {
        model_type: "qwen3_moe",
        class: "Qwen3MoeForCausalLM",
        head_dim: None,
        is_dense: |config, layer| {
            let step = config.count("decoder_sparse_step").or(1).value()?;
            let listed = config.read("mlp_only_layers", "a list of layers", |list| {
                list.as_array()?.iter().map(count).collect::<Option<Vec<_>>>()
            });
            Ok(listed.or(Vec::new()).value()?.contains(&layer) || !(layer + 1).is_multiple_of(step))
        },
        ..QWEN3
    },
    QWEN3_5,
    Family {
        model_type: "qwen3_5_moe_text",
        class: "Qwen3_5MoeForCausalLM",
        is_dense: |_, _| Ok(false),
        names: &[
            ("shared_gate", "{model}.layers.{layer}.mlp.shared_expert.gate_proj"),
            ("shared_up", "{model}.layers.{layer}.mlp.shared_expert.up_proj"),
            ("shared_down", "{model}.layers.{layer}.mlp.shared_expert.down_proj"),
        ],
        ..QWEN3_5
    },
    DEEPSEEK,
    Family { model_type: "kimi_k2", ..DEEPSEEK },
    Family {
        model_type: "deepseek_v32",
        class: "DeepseekV32ForCausalLM",
        traits: &[Latent, NeighbourPairs],
        indexer_pairing: Some(Pairing::Halves),
        ..DEEPSEEK
    },
    Family {
        model_type: "glm4_moe",
        class: "Glm4MoeForCausalLM",
        traits: &[NoOutputBias],
        defaults: || {
            json!({
                "partial_rotary_factor": 0.5, "use_qk_norm": false, "routed_scaling_factor": 1.0,
                "first_k_dense_replace": 1, "norm_topk_prob": true,
            })
        },
        epsilon: 1e-5,
        kv_heads_are_heads: false,
        ..DEEPSEEK
    },
    Family {
        model_type: "glm4_moe_lite",
        class: "Glm4MoeLiteForCausalLM",
        defaults: || {
            json!({
                "routed_scaling_factor": 1.8, "first_k_dense_replace": 1, "rope_interleave": true,
                "norm_topk_prob": true,
            })
        },
        epsilon: LATENT_EPSILON,
        ..DEEPSEEK
    },
    Family {
        model_type: "glm_moe_dsa",
        class: "GlmMoeDsaForCausalLM",
        defaults: || Value::Null,
        epsilon: LATENT_EPSILON,
        indexer_pairing: Some(Pairing::Neighbours),
        ..DEEPSEEK
    },
    GEMMA2,
    Family {
        model_type: "gemma3_text",
        class: "Gemma3ForCausalLM",
        traits: &[GainsFromOne, ScaledEmbedding, OutputNorms, QkNorm],
        defaults: || {
            gemma(json!({
                "vocab_size": 262_208, "query_pre_attn_scalar": 256, "final_logit_softcapping": null,
                "rope_theta": 1e6,
            }))
        },
        moved: &[
            FULL_ROPE,
            SLIDING_ROPE,
            ("sliding_attention", "rope_theta", "rope_local_base_freq"),
            ("sliding_attention", "rope_scaling", ""),
        ],
        pattern: Some(("sliding_attention", "sliding_window_pattern", 6)),
        ..GEMMA2
    },
    Family {
        model_type: "gemma4_text",
        class: "Gemma4ForCausalLM",
        traits: &[
            ScaledEmbedding,
            OutputNorms,
            StoredScale,
            EndsFull,
            QkNorm,
            ValueNorm,
            UnscaledScores,
            NormalisedExperts,
            ExpertsOwnNorms,
        ],
        defaults: || {
            gemma(json!({
                "vocab_size": 262_144, "global_head_dim": 512, "attention_k_eq_v": false,
                "final_logit_softcapping": null, "shared_expert_intermediate_size": null,
                "hidden_size_per_layer_input": 256,
                "rope_parameters": { "full_attention": {
                    "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6,
                } },
            }))
        },
        moved: &[
            FULL_ROPE,
            SLIDING_ROPE,
            ("full_attention", "head_dim", "global_head_dim"),
            ("", "num_experts_per_tok", "top_k_experts"),
            ("", "shared_expert_intermediate_size", "intermediate_size"),
        ],
        pattern: Some(("sliding_attention", "", 6)),
        window: Window::Always(Some(512)),
        routing: Routing::ScaledSoftmax,
        is_dense: |config, _| Ok(!config.flag("enable_moe_block").or(false).value()?),
        names: &[
            ("ffn_norm", "{model}.layers.{layer}.pre_feedforward_layernorm"),
            ("router", "{model}.layers.{layer}.router.proj"),
            ("stacked_gate_up", "{model}.layers.{layer}.experts.gate_up_proj"),
            ("stacked_down", "{model}.layers.{layer}.experts.down_proj"),
            ("expert_gate", "{model}.layers.{layer}.experts.{expert}.gate_proj"),
            ("expert_up", "{model}.layers.{layer}.experts.{expert}.up_proj"),
            ("expert_down", "{model}.layers.{layer}.experts.{expert}.down_proj"),
            ("shared_gate", "{model}.layers.{layer}.mlp.gate_proj"),
            ("shared_up", "{model}.layers.{layer}.mlp.up_proj"),
            ("shared_down", "{model}.layers.{layer}.mlp.down_proj"),
        ],
        ..GEMMA2
    },
    Family {
        model_type: "gpt_oss",
        class: "GptOssForCausalLM",
        traits: &[Sinks, NormalisedExperts, BiasedExperts],
        defaults: || {
            json!({
                "attention_bias": true, "swiglu_limit": 7.0, "rope_theta": 150_000,
                "rope_scaling": {
                    "rope_type": "yarn", "factor": 32, "truncate": false,
                    "original_max_position_embeddings": 4_096,
                },
            })
        },
        moved: &[ONE_WIDTH],
        pattern: Some(("sliding_attention", "", 2)),
        epsilon: 1e-5,
        head_dim: Some(64),
        window: Window::Always(Some(128)),
        is_dense: |_, _| Ok(false),
        names: &[
            ("router", "{model}.layers.{layer}.mlp.router"),
            STACKS[0],
            STACKS[1],
            ("stacks_transposed", "true"),
            ("stacks_interleaved", "true"),
        ],
        ..MISTRAL
    },
];

const QWEN_VISION: Wrapper = Wrapper {
    model_type: "qwen3_5",
    class: "Qwen3_5ForConditionalGeneration",
    text: "qwen3_5_text",
    under: "model.language_model",
    names: &[],
    unread: &["*visual.*"],
};

pub(super) const WRAPPERS: &[Wrapper] = &[
    Wrapper {
        model_type: "qwen3_vl",
        class: "Qwen3VLForConditionalGeneration",
        text: "qwen3_vl_text",
        ..QWEN_VISION
    },
    QWEN_VISION,
    Wrapper {
        model_type: "qwen3_5_moe",
        class: "Qwen3_5MoeForConditionalGeneration",
        text: "qwen3_5_moe_text",
        names: STACKS,
        ..QWEN_VISION
    },
    Wrapper {
        model_type: "gemma3",
        class: "Gemma3ForConditionalGeneration",
        text: "gemma3_text",
        under: "language_model.model",
        names: &[("head", "language_model.lm_head")],
        unread: &["*vision_tower.*", "*multi_modal_projector.*"],
    },
    Wrapper {
        model_type: "kimi_k25",
        class: "KimiK25ForConditionalGeneration",
        text: "kimi_k2",
        under: "language_model.model",
        names: &[("head", "language_model.lm_head")],
        unread: &["*vision_tower.*", "*mm_projector.*"],
    },
    Wrapper {
        model_type: "gemma4",
        class: "Gemma4ForConditionalGeneration",
        text: "gemma4_text",
        unread: &["*vision_tower.*", "*embed_vision.*", "*audio_tower.*", "*embed_audio.*"],
        ..QWEN_VISION
    },
];

fn first_are_dense(config: &Config, layer: u32) -> Reading<bool> {
    let first = config.count("first_k_dense_replace").or(3).value()?;
    let step = config.count("moe_layer_freq").or(1).value()?;
    Ok(layer < first || !layer.is_multiple_of(step))
}

/// What every Gemma's `text_config` may leave out, and `own`.
fn gemma(own: Value) -> Value {
    let mut all = json!({
        "hidden_size": 2_304, "intermediate_size": 9_216, "num_attention_heads": 8,
        "num_key_value_heads": 4, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131_072, "tie_word_embeddings": true,
    });
    own.as_object().into_iter().flatten().for_each(|(key, value)| all[key] = value.clone());
    all
}
