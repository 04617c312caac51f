//! What each family's code does where its `config.json` says nothing. Nothing else names a family.

use super::ConfigError;
use super::file::{Config, count};
use super::said::Reading;
use crate::diagnostic::{alternatives, clipped};
use crate::model::{Attention, Ffn, Model, Pairing, Routing};

/// What a family's code makes of `sliding_window`.
#[derive(Clone, Copy)]
pub(crate) enum Window {
    /// It has none, so the key is refused.
    Never,
    /// Nothing, until `use_sliding_window` turns it on.
    Switched,
    /// It covers every layer that `layer_types` does not call full. This is the size without the key.
    Always(Option<u64>),
}

#[derive(Clone, Copy)]
pub(crate) struct Family {
    model_type: &'static str,
    class: &'static str,
    pub epsilon: f64,
    pub is_latent: bool,
    /// Otherwise the hidden size over the heads.
    pub head_dim: Option<u32>,
    /// Whether each head has its own keys and values unless the file says otherwise.
    pub kv_heads_are_heads: bool,
    /// Whether queries, keys and values, and not the output, have biases though no key says so.
    pub has_qkv_bias: bool,
    pub has_qk_norm: bool,
    pub window: Window,
    pub indexer_pairing: Option<Pairing>,
    pub routing: Routing,
    /// Whether a layer has no experts.
    pub is_dense: fn(&Config, u32) -> Reading<bool>,
}

const LLAMA: Family = Family {
    model_type: "llama",
    class: "LlamaForCausalLM",
    epsilon: 1e-6,
    is_latent: false,
    head_dim: None,
    kv_heads_are_heads: true,
    has_qkv_bias: false,
    has_qk_norm: false,
    window: Window::Never,
    indexer_pairing: None,
    routing: Routing::Softmax,
    is_dense: |_, _| Ok(true),
};

const MISTRAL: Family = Family {
    model_type: "mistral",
    class: "MistralForCausalLM",
    kv_heads_are_heads: false,
    window: Window::Always(Some(4_096)),
    ..LLAMA
};

const QWEN: Family = Family { kv_heads_are_heads: false, window: Window::Switched, ..LLAMA };

const LATENT_EPSILON: f64 = 1e-5;

const FAMILIES: &[Family] = &[
    LLAMA,
    MISTRAL,
    Family { model_type: "ministral", class: "MinistralForCausalLM", ..MISTRAL },
    Family { model_type: "qwen2", class: "Qwen2ForCausalLM", has_qkv_bias: true, ..QWEN },
    Family {
        model_type: "qwen3",
        class: "Qwen3ForCausalLM",
        head_dim: Some(128),
        has_qk_norm: true,
        ..QWEN
    },
    Family {
        model_type: "qwen3_moe",
        class: "Qwen3MoeForCausalLM",
        has_qk_norm: true,
        is_dense: |config, layer| {
            let step = config.count("decoder_sparse_step").or(1).value()?;
            let listed = config.read("mlp_only_layers", "a list of layers", |list| {
                list.as_array()?.iter().map(count).collect::<Option<Vec<_>>>()
            });
            Ok(listed.or(Vec::new()).value()?.contains(&layer) || !(layer + 1).is_multiple_of(step))
        },
        ..QWEN
    },
    Family {
        model_type: "glm_moe_dsa",
        class: "GlmMoeDsaForCausalLM",
        epsilon: LATENT_EPSILON,
        is_latent: true,
        indexer_pairing: Some(Pairing::Neighbours),
        routing: Routing::BiasedSigmoid,
        is_dense: |config, layer| {
            let first = config.count("first_k_dense_replace").or(3).value()?;
            let step = config.count("moe_layer_freq").or(1).value()?;
            Ok(layer < first || !layer.is_multiple_of(step))
        },
        ..LLAMA
    },
];

impl Family {
    pub fn of(config: &Config) -> Result<Family, ConfigError> {
        let unsupported = |line| ConfigError::Unsupported(vec![line]);
        let class =
            config.read("architectures", "", |classes| Some(classes[0].as_str()?.to_owned()));
        let (model_type, class) = (config.text("model_type"), class.value().ok());
        let find = |name: &str, get: fn(&Family) -> &'static str| {
            FAMILIES.iter().find(|family| get(family) == name).ok_or_else(|| unknown(name))
        };
        let family = match (model_type.stated().map_err(unsupported)?, &class) {
            (None, Some(class)) => find(class, |family| family.class)?,
            _ => find(&model_type.value().map_err(unsupported)?, |family| family.model_type)?,
        };
        match class {
            Some(class) if class != family.class => Err(unknown(&class)),
            _ => Ok(*family),
        }
    }

    /// For a spec written by hand: the defaults of the known families that have its blocks.
    pub fn resembling(model: &Model) -> Family {
        let mut family = LLAMA;
        for layer in &model.layers {
            match layer.attention {
                Attention::Latent(_) => family.epsilon = LATENT_EPSILON,
                Attention::Grouped(block) => {
                    let is_qwen = block.qk_norm || block.qkv_bias && !block.output_bias;
                    family.window = match family.window {
                        _ if block.sliding_window.is_some() => Window::Always(None),
                        Window::Never if is_qwen => Window::Switched,
                        so_far => so_far,
                    };
                }
            }
            if let Ffn::Experts(block) = layer.ffn {
                family.routing = block.routing;
            }
        }
        family
    }
}

fn unknown(name: &str) -> ConfigError {
    let known: Vec<_> = FAMILIES.iter().map(|family| family.model_type).collect();
    let found = clipped(&name.escape_debug().to_string());
    ConfigError::Architecture { found, known: alternatives(&known) }
}
