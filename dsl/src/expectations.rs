//! What a model's spec implies of a checkpoint's `config.json`. The runtime checks these at
//! start-up, and `import` checks them to find what it cannot express.

use serde_json::{Value, json};

use crate::model::*;
use crate::tensors::Tensor;

/// Keys with which other architectures change the mathematics while keeping the same tensors.
const FOREIGN_KEYS: &[&str] = &[
    "attention_chunk_size",
    "attention_multiplier",
    "attn_logit_softcapping",
    "clip_qkv",
    "dual_chunk_attention_config",
    "embedding_multiplier",
    "final_logit_softcapping",
    "logit_scale",
    "logits_scaling",
    "no_rope_layers",
    "query_pre_attn_scalar",
    "residual_multiplier",
    "scale_depth",
    "scale_emb",
    "swiglu_limit",
];

/// Every one of `keys` that is present and not null is one of `any_of`. If none is, `default` is.
#[derive(PartialEq)]
pub(crate) struct Expectation {
    pub what: &'static str,
    pub keys: Vec<String>,
    pub any_of: Vec<Value>,
    pub default: Option<Value>,
    /// The key that transformers reads in their place, if none is present.
    pub fallback: Option<&'static str>,
}

/// What `model` implies of `config.json`, and which tensors may go unread, as JSON.
pub fn expectations(model: &Model) -> String {
    let entry = |Expectation { what, keys, any_of, default, fallback }| {
        let mut entry = json!({ "what": what, "keys": keys, "any_of": any_of });
        if let Some(default) = default {
            entry["default"] = default;
        }
        if let Some(fallback) = fallback {
            entry["fallback"] = json!(fallback);
        }
        entry
    };
    let mut unread = model.unread.clone();
    unread.push("*.rotary_emb.inv_freq".into());
    if model.tied_head {
        unread.push(format!("{}.weight", model.tensors.stem(Tensor::Head)));
    }
    let config: Vec<_> = of_config(model).into_iter().map(entry).collect();
    json!({ "config": config, "unread_tensors": unread }).to_string()
}

pub(crate) fn of_config(model: &Model) -> Vec<Expectation> {
    let mut list = List(Vec::new());
    list.model(model);
    let mut distinct = Vec::new();
    for (index, layer) in model.layers.iter().enumerate() {
        if !model.layers[..index].contains(layer) {
            list.layer(layer);
        }
    }
    for expectation in list.0 {
        if !distinct.contains(&expectation) {
            distinct.push(expectation);
        }
    }
    distinct
}

struct List(Vec<Expectation>);

impl Expectation {
    /// Gives the value that transformers assumes when the key is absent.
    fn or(&mut self, default: impl Into<Value>) {
        self.default = Some(default.into());
    }
}

impl List {
    /// `keys` are separated by spaces. `rope.KEY` stands for both of transformers' spellings.
    fn any_of(&mut self, what: &'static str, keys: &str, any_of: Vec<Value>) -> &mut Expectation {
        let spellings = |key: &str| match key.strip_prefix("rope.") {
            Some(key) => vec![format!("rope_scaling.{key}"), format!("rope_parameters.{key}")],
            None => vec![key.into()],
        };
        let keys = keys.split(' ').flat_map(spellings).collect();
        self.0.push_mut(Expectation { what, keys, any_of, default: None, fallback: None })
    }

    fn is(&mut self, what: &'static str, keys: &str, value: impl Into<Value>) -> &mut Expectation {
        self.any_of(what, keys, vec![value.into()])
    }

    fn absent(&mut self, what: &'static str, keys: &str) {
        self.any_of(what, keys, Vec::new());
    }

    fn model(&mut self, model: &Model) {
        let each =
            |name: fn(&Layer) -> &'static str| model.layers.iter().map(name).collect::<Value>();
        let any = |test: fn(&Layer) -> bool| model.layers.iter().any(test);
        let is_latent = any(|layer| matches!(layer.attention, Attention::Latent(_)));
        self.is("vocabulary", "vocab_size", model.vocab);
        self.is("hidden size", "hidden_size", model.hidden);
        self.is("number of layers", "num_hidden_layers", model.layers.len());
        // Yarn is usually switched on without raising this key.
        let is_stretched = matches!(model.layers[0].attention.rope().scaling,
            Scaling::Yarn { factor, original, .. } if model.positions == stretched(factor, original));
        if !is_stretched {
            self.is("trained positions", "max_position_embeddings", model.positions);
        }
        self.is("norm epsilon", "rms_norm_eps", model.norm_eps).or(if is_latent {
            1e-5
        } else {
            1e-6
        });
        self.is("tied head", "tie_word_embeddings", model.tied_head).or(false);
        self.any_of(
            "activation",
            "hidden_act hidden_activation",
            vec!["silu".into(), "swish".into()],
        );
        self.is("feed-forward bias", "mlp_bias", false);
        self.is("causal attention", "is_causal", true);
        self.is("sliding window", "use_sliding_window", false);
        self.is("rope's share of a head", "partial_rotary_factor rope.partial_rotary_factor", 1);
        self.absent("rope for each kind of layer", "rope.full_attention rope.sliding_attention");
        self.absent("unsupported setting", &FOREIGN_KEYS.join(" "));
        if model.fp8 {
            let block = "quantization_config.weight_block_size";
            self.is("quantisation", "quantization_config.quant_method", "fp8").or("none");
            self.is("fp8 format", "quantization_config.fmt", "e4m3");
            self.is("fp8 block size", block, [FP8_BLOCK; 2]).or("the whole tensor");
        } else {
            self.absent("quantisation", "quantization_config.quant_method");
        }
        // The older keys for these two patterns decide which tensors exist, so loading checks them.
        let ffn_kind = |layer: &Layer| match layer.ffn {
            Ffn::SwiGlu { .. } => "dense",
            Ffn::Experts(_) => "sparse",
        };
        self.is("layers with experts", "mlp_layer_types", each(ffn_kind));
        if any(|layer| matches!(layer.attention.keys(), Keys::Indexed(_))) {
            let indexer_kind = |layer: &Layer| match layer.attention.keys() {
                Keys::Indexed(_) => "full",
                Keys::Shared => "shared",
                Keys::All => "none",
            };
            self.is("layers with an indexer", "indexer_types", each(indexer_kind));
        } else {
            self.absent("indexer", "index_topk");
        }
        if !is_latent {
            self.is("kinds of attention", "layer_types", each(|_| "full_attention"));
        }
    }

    fn layer(&mut self, layer: &Layer) {
        self.rope(layer.attention.rope());
        match &layer.attention {
            Attention::Grouped(grouped) => self.grouped(grouped),
            Attention::Latent(latent) => self.latent(latent),
        }
        match &layer.ffn {
            Ffn::SwiGlu { width } => _ = self.is("feed-forward width", "intermediate_size", *width),
            Ffn::Experts(experts) => self.experts(experts),
        }
    }

    fn grouped(&mut self, block: &Grouped) {
        self.is("attention heads", "num_attention_heads", block.heads);
        self.is("KV heads", "num_key_value_heads", block.kv_heads);
        self.is("head size", "head_dim", block.head_dim);
        self.is("attention bias", "attention_bias", block.qkv_bias);
        let neighbours = block.rope.pairing == Pairing::Neighbours;
        self.is("rope pairing", "rope_interleave rope_interleaved", neighbours).or(false);
        // Checkpoints with these blocks name a window that only `use_sliding_window` turns on.
        let has_switch = block.qk_norm || (block.qkv_bias && !block.output_bias);
        if !has_switch {
            self.absent("sliding window", "sliding_window");
        }
    }

    fn latent(&mut self, block: &Latent) {
        self.is("attention heads", "num_attention_heads", block.heads);
        self.is("query rank", "q_lora_rank", block.q_rank);
        self.is("KV rank", "kv_lora_rank", block.kv_rank);
        self.is("head size without rope", "qk_nope_head_dim", block.nope_dim);
        self.is("head size with rope", "qk_rope_head_dim", block.rope_dim);
        self.is("value size", "v_head_dim", block.value_dim);
        self.is("attention bias", "attention_bias", false);
        self.is("rope pairing", "rope_interleave", block.rope.pairing == Pairing::Neighbours)
            .or(true);
        self.absent("sliding window", "sliding_window");
        if let Keys::Indexed(indexer) = block.keys {
            self.is("indexer heads", "index_n_heads", indexer.heads);
            self.is("indexer head size", "index_head_dim", indexer.head_dim);
            self.is("selected keys", "index_topk", indexer.top_k).or(2_048);
            let neighbours = indexer.pairing == Pairing::Neighbours;
            self.is("indexer rope pairing", "indexer_rope_interleave", neighbours);
        }
    }

    fn rope(&mut self, rope: &Rope) {
        self.is("rope theta", "rope_theta rope.rope_theta", rope.theta).or(10_000.0);
        let (kind, factor, original) = match rope.scaling {
            Scaling::None => ("default", None, None),
            Scaling::Llama3 { factor, low_frequency, high_frequency, original } => {
                self.is("rope's low frequency", "rope.low_freq_factor", low_frequency);
                self.is("rope's high frequency", "rope.high_freq_factor", high_frequency);
                ("llama3", Some(factor), Some(original))
            }
            Scaling::Yarn { factor, beta_fast, beta_slow, amplitude, original } => {
                self.is("yarn's fast beta", "rope.beta_fast", beta_fast).or(32.0);
                self.is("yarn's slow beta", "rope.beta_slow", beta_slow).or(1.0);
                self.is("yarn's amplitude", "rope.attention_factor", amplitude)
                    .or(yarn_amplitude(factor));
                self.is("yarn's rounding", "rope.truncate", true);
                self.absent("yarn's other amplitudes", "rope.mscale rope.mscale_all_dim");
                ("yarn", Some(factor), Some(original))
            }
        };
        self.is("rope scaling", "rope.rope_type rope.type", kind).or("default");
        if let Some((factor, original)) = factor.zip(original) {
            self.is("rope's factor", "rope.factor", factor);
            // transformers prefers the outer key, where there is one.
            let keys = "rope.original_max_position_embeddings original_max_position_embeddings";
            self.is("rope's original positions", keys, original).fallback =
                Some("max_position_embeddings");
        }
    }

    fn experts(&mut self, block: &Experts) {
        let (scoring, method, normalise, scale) = match block.routing {
            Routing::Softmax => ("softmax", "greedy", false, 1.0),
            Routing::BiasedSigmoid => ("sigmoid", "noaux_tc", true, 2.5),
        };
        self.is("number of experts", "num_experts num_local_experts n_routed_experts", block.count);
        self.is("active experts", "num_experts_per_tok", block.active);
        self.is("expert width", "moe_intermediate_size", block.width);
        self.is("routing", "scoring_func", scoring);
        self.is("choice of experts", "topk_method", method);
        self.is("expert groups", "n_group topk_group", 1);
        self.is("normalised routing", "norm_topk_prob", block.normalise).or(normalise);
        self.is("routing scale", "routed_scaling_factor", block.scale).or(scale);
        let shared = f64::from(block.shared_width.unwrap_or(0)) / f64::from(block.width);
        self.is("shared experts", "n_shared_experts", shared);
    }
}

/// The positions that yarn stretches `original` to.
pub(crate) fn stretched(factor: f64, original: u64) -> u64 {
    (original as f64 * factor) as u64
}
