//! The blocks that Plimsoll lacks, and the keys by which a `config.json` asks for them.

use serde_json::{Value, json};

use super::file::Config;

/// A line for each key that asks for one.
pub(super) fn blocks(config: &Config) -> Vec<String> {
    let (off, one) = (vec![json!(false), json!(0)], vec![json!(1)]);
    let causal = vec![json!(false), json!("vision")];
    let signs: [(&str, &str, &[Value]); 15] = [
        ("attention that is not causal", "is_causal", &[json!(true)]),
        ("attention that is not causal", "use_bidirectional_attention", &causal),
        ("a sliding window from some layer on", "use_sliding_window", &off),
        ("chunked attention", "attention_chunk_size dual_chunk_attention_config", &[]),
        ("layers without rope", "no_rope_layers", &[]),
        ("clipped queries, keys and values", "clip_qkv", &[]),
        ("a norm across all query heads", "qk_norm_type", &[json!("per_head")]),
        ("compressed attention", "compress_ratios", &[]),
        ("Mamba layers", "hybrid_override_pattern mamba_d_state mamba_num_heads", &[]),
        ("hyper-connections", "hc_mult", &[]),
        ("embeddings for each layer", "hidden_size_per_layer_input", &off),
        ("layers that share a cache", "num_kv_shared_layers", &off),
        ("multipliers on branches", "residual_multiplier scale_depth", &one),
        ("a multiplier on logits", "logit_scale logits_scaling", &one),
        (
            "multipliers under these keys",
            "attention_multiplier embedding_multiplier scale_emb",
            &[],
        ),
    ];
    let lines = |(block, keys, allowed): (&str, &str, &[Value])| {
        let refusals = config.refusals(keys, allowed);
        Vec::from_iter(refusals.iter().map(|line| format!("{line} (not supported: {block})")))
    };
    signs.into_iter().flat_map(lines).collect()
}

/// What the code of a `model_type` needs, where no key shows it.
pub(super) fn unkeyed(model_type: &str) -> Option<&'static str> {
    Some(match model_type {
        "olmo2" | "olmo3" => "norms only after each branch, and a norm across all query heads",
        "qwen3_next" => "a delta net whose projections are interleaved by key head",
        "deepseek_v2" => "softmax routing within groups, and latent attention with no query latent",
        "gpt2" | "gpt_neox" | "phi" | "falcon" | "starcoder2" => {
            "LayerNorm, and a feed-forward block without a gate"
        }
        "cohere" | "cohere2" => "LayerNorm, and attention beside the feed-forward block",
        _ => return None,
    })
}
