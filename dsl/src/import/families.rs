//! How each family's `config.json` spells the language's blocks. Only `import` knows families.

use super::ImportError;
use super::config::{Config, Result, count};
use crate::diagnostic::{alternatives, clipped};
use crate::expectations::stretched;
use crate::syntax::number::literal;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Family {
    Llama,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    GlmMoeDsa,
}

/// Each family's `model_type` and class.
const FAMILIES: [(&str, &str, Family); 5] = [
    ("llama", "LlamaForCausalLM", Family::Llama),
    ("qwen2", "Qwen2ForCausalLM", Family::Qwen2),
    ("qwen3", "Qwen3ForCausalLM", Family::Qwen3),
    ("qwen3_moe", "Qwen3MoeForCausalLM", Family::Qwen3Moe),
    ("glm_moe_dsa", "GlmMoeDsaForCausalLM", Family::GlmMoeDsa),
];

/// A key of a `layers` block: its usual value, and the layers that have another.
pub(super) struct LayerKey {
    pub key: &'static str,
    pub usual: String,
    pub exception: Option<(String, Vec<usize>)>,
}

impl LayerKey {
    fn uniform(key: &'static str, usual: String) -> LayerKey {
        LayerKey { key, usual, exception: None }
    }

    /// `special` for the layers that are `marked`, and `usual` for the others.
    fn split(
        key: &'static str,
        marked: &[bool],
        special: impl FnOnce() -> Result<String>,
        usual: impl FnOnce() -> Result<String>,
    ) -> Result<LayerKey> {
        let layers: Vec<usize> = (0..marked.len()).filter(|&layer| marked[layer]).collect();
        Ok(match layers.len() {
            0 => LayerKey::uniform(key, usual()?),
            all if all == marked.len() => LayerKey::uniform(key, special()?),
            _ => LayerKey { key, usual: usual()?, exception: Some((special()?, layers)) },
        })
    }
}

impl Family {
    pub fn of(config: &Config) -> Result<Family> {
        let model_type = config.text(&["model_type"])?;
        let class = config.get("architectures").and_then(|classes| classes[0].as_str());
        let unknown = |name: &str| ImportError::Architecture {
            found: clipped(&name.escape_debug().to_string()),
            known: alternatives(&FAMILIES.map(|(model_type, ..)| model_type)),
        };
        let row = match (model_type, class) {
            (Some(name), _) => FAMILIES.iter().find(|row| row.0 == name).ok_or(unknown(name))?,
            (_, Some(name)) => FAMILIES.iter().find(|row| row.1 == name).ok_or(unknown(name))?,
            (None, None) => return Err(ImportError::Missing("model_type".into())),
        };
        match class {
            Some(name) if name != row.1 => Err(unknown(name)),
            _ => Ok(row.2),
        }
    }

    pub fn default_epsilon(self) -> f64 {
        if self == Family::GlmMoeDsa { 1e-5 } else { 1e-6 }
    }

    pub fn layer_keys(self, config: &Config, rope: &Rope, layers: usize) -> Result<Vec<LayerKey>> {
        let swiglu = || Ok(call("swiglu", &[size(config, "width", "intermediate_size")?]));
        let dense = self.dense_layers(config, layers)?;
        let ffn = LayerKey::split("ffn", &dense, swiglu, || self.experts(config))?;
        if self != Family::GlmMoeDsa {
            return Ok(vec![LayerKey::uniform("attention", self.grouped(config, rope)?), ffn]);
        }
        let indexed = indexed_layers(config, layers)?;
        let keys = LayerKey::split("keys", &indexed, || indexer(config), || Ok("shared".into()))?;
        Ok(vec![LayerKey::uniform("attention", latent(config, rope)?), keys, ffn])
    }

    fn grouped(self, config: &Config, rope: &Rope) -> Result<String> {
        let heads = config.count("num_attention_heads")?;
        let head_dim = match self {
            Family::Qwen3 => 128,
            _ => config.count("hidden_size")? / heads.max(1),
        };
        let kv_heads = match self {
            Family::Llama => config.count_or("num_key_value_heads", heads)?,
            _ => config.count("num_key_value_heads")?,
        };
        let mut arguments = vec![
            format!("heads = {heads}"),
            format!("kv_heads = {kv_heads}"),
            format!("head_dim = {}", config.count_or("head_dim", head_dim)?),
            rope.argument(false),
        ];
        // Qwen2 has these biases though no key says so.
        let has_bias = self != Family::Qwen2 && config.flag("attention_bias", false)?;
        let switches = [
            ("qkv_bias", has_bias || self == Family::Qwen2),
            ("output_bias", has_bias),
            ("qk_norm", matches!(self, Family::Qwen3 | Family::Qwen3Moe)),
        ];
        arguments
            .extend(switches.iter().filter(|(_, on)| *on).map(|(key, _)| format!("{key} = true")));
        Ok(call("gqa", &arguments))
    }

    fn dense_layers(self, config: &Config, layers: usize) -> Result<Vec<bool>> {
        let each = 0..layers as u64;
        Ok(match self {
            Family::Llama | Family::Qwen2 | Family::Qwen3 => vec![true; layers],
            Family::Qwen3Moe => {
                let step = config.count_or("decoder_sparse_step", 1)?;
                let listed = config.read(&["mlp_only_layers"], "a list of layers", |list| {
                    list.as_array()?.iter().map(count).collect::<Option<Vec<_>>>()
                })?;
                let listed = listed.unwrap_or_default();
                each.map(|layer| listed.contains(&layer) || !(layer + 1).is_multiple_of(step))
                    .collect()
            }
            Family::GlmMoeDsa => {
                match config.pattern("mlp_layer_types", ["dense", "sparse"], layers)? {
                    Some(dense) => dense,
                    None => {
                        let first = config.count_or("first_k_dense_replace", 3)?;
                        let step = config.count_or("moe_layer_freq", 1)?;
                        each.map(|layer| layer < first || !layer.is_multiple_of(step)).collect()
                    }
                }
            }
        })
    }

    fn experts(self, config: &Config) -> Result<String> {
        let is_glm = self == Family::GlmMoeDsa;
        let count = config.any_count(&["num_experts", "n_routed_experts", "num_local_experts"])?;
        let count = count.ok_or_else(|| ImportError::Missing("num_experts".into()))?;
        let width = config.count("moe_intermediate_size")?;
        let mut arguments = vec![
            format!("count = {count}"),
            size(config, "active", "num_experts_per_tok")?,
            format!("width = {width}"),
            format!("routing = {}", if is_glm { "biased_sigmoid" } else { "softmax" }),
            format!("normalise = {}", config.flag("norm_topk_prob", is_glm)?),
        ];
        if is_glm {
            let scale = config.real(&["routed_scaling_factor"])?.unwrap_or(2.5);
            arguments.push(format!("scale = {}", real(scale)));
            let shared = config.count_or("n_shared_experts", 1)? * width;
            arguments.extend((shared > 0).then(|| format!("shared_width = {shared}")));
        }
        Ok(call("experts", &arguments))
    }
}

fn latent(config: &Config, rope: &Rope) -> Result<String> {
    let arguments = [
        size(config, "heads", "num_attention_heads")?,
        size(config, "q_rank", "q_lora_rank")?,
        size(config, "kv_rank", "kv_lora_rank")?,
        size(config, "nope_dim", "qk_nope_head_dim")?,
        size(config, "rope_dim", "qk_rope_head_dim")?,
        size(config, "value_dim", "v_head_dim")?,
        rope.argument(config.flag("rope_interleave", true)?),
    ];
    Ok(call("latent", &arguments))
}

fn indexer(config: &Config) -> Result<String> {
    let mut arguments = vec![
        size(config, "heads", "index_n_heads")?,
        size(config, "head_dim", "index_head_dim")?,
        format!("top_k = {}", config.count_or("index_topk", 2_048)?),
    ];
    arguments.extend(config.flag("indexer_rope_interleave", true)?.then(|| NEIGHBOURS.into()));
    Ok(call("indexer", &arguments))
}

fn indexed_layers(config: &Config, layers: usize) -> Result<Vec<bool>> {
    for key in ["indexer_types", "index_topk_pattern"] {
        if let Some(indexed) = config.pattern(key, ["full", "shared"], layers)? {
            return Ok(indexed);
        }
    }
    let every = config.count_or("index_topk_freq", 1)?.max(1);
    let offset = config.count_or("index_skip_topk_offset", 2)?;
    Ok((1..=layers as u64).map(|nth| nth.saturating_sub(offset).is_multiple_of(every)).collect())
}

const NEIGHBOURS: &str = "pairing = neighbours";

/// Rope's settings, in either of transformers' spellings.
pub(super) struct Rope {
    theta: f64,
    scaling: Option<String>,
    /// The positions that the model can use with them.
    pub positions: u64,
}

impl Rope {
    /// A kind of scaling that is unknown is left out here, and refused with the other settings.
    pub fn of(config: &Config) -> Result<Rope> {
        let holder =
            if config.get("rope_scaling").is_some() { "rope_scaling" } else { "rope_parameters" };
        let key = |name: &str| format!("{holder}.{name}");
        let theta =
            config.real(&[&key("rope_theta"), "rope_parameters.rope_theta", "rope_theta"])?;
        let positions = config.count("max_position_embeddings")?;
        let mut rope = Rope { theta: theta.unwrap_or(10_000.0), scaling: None, positions };
        let (kind, options) = match config.text(&[&key("rope_type"), &key("type")])? {
            Some(kind @ "llama3") => (
                kind,
                &[("low_frequency", "low_freq_factor"), ("high_frequency", "high_freq_factor")][..],
            ),
            Some(kind @ "yarn") => (
                kind,
                &[
                    ("beta_fast", "beta_fast"),
                    ("beta_slow", "beta_slow"),
                    ("amplitude", "attention_factor"),
                ][..],
            ),
            _ => return Ok(rope),
        };
        let factor =
            config.real(&[&key("factor")])?.ok_or_else(|| ImportError::Missing(key("factor")))?;
        let original = config.count_or(&key("original_max_position_embeddings"), positions)?;
        let mut arguments =
            vec![format!("factor = {}", real(factor)), format!("original = {original} tokens")];
        for (ours, theirs) in options {
            arguments.extend(
                config.real(&[&key(theirs)])?.map(|value| format!("{ours} = {}", real(value))),
            );
        }
        rope.scaling = Some(format!("scaling = {}", call(kind, &arguments)));
        if kind == "yarn" {
            rope.positions = positions.max(stretched(factor, original));
        }
        Ok(rope)
    }

    fn argument(&self, pairs_neighbours: bool) -> String {
        let mut arguments = vec![format!("theta = {}", real(self.theta))];
        arguments.extend(pairs_neighbours.then(|| NEIGHBOURS.into()));
        arguments.extend(self.scaling.clone());
        format!("rope = {}", call("rope", &arguments))
    }
}

fn size(config: &Config, ours: &str, theirs: &str) -> Result<String> {
    Ok(format!("{ours} = {}", config.count(theirs)?))
}

fn call(name: &str, arguments: &[String]) -> String {
    format!("{name}({})", arguments.join(", "))
}

/// The shortest text that reads back as `number`.
pub(super) fn real(number: f64) -> String {
    if number.fract() == 0.0 && (0.0..1e15).contains(&number) {
        literal(number as u64)
    } else {
        format!("{number:?}")
    }
}
