//! What a family's code does where its `config.json` says nothing. Only this module names families.

mod known;
mod naming;

use serde_json::Value;

use self::known::{FAMILIES, LATENT_EPSILON, LLAMA, WRAPPERS};
pub(crate) use self::naming::Naming;
use super::file::Config;
use super::said::{Reading, Said, Term};
use super::{ConfigError, missing};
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

/// Something that a family's code does and no key says.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Trait {
    GainsFromOne,
    /// By the root of the hidden size.
    ScaledEmbedding,
    OutputNorms,
    StoredScale,
    /// Its last layer is full, whatever the period.
    EndsFull,
    Latent,
    /// Whatever `rope_interleave` says.
    NeighbourPairs,
    /// It reads `su` and `yarn` as `longrope`.
    OnlyLongRope,
    /// Whatever `attention_bias` says.
    QkvBias,
    NoOutputBias,
    QkNorm,
    ValueNorm,
    UnscaledScores,
    Sinks,
    GatedAttention,
    /// Whatever `norm_topk_prob` says.
    NormalisedExperts,
    BiasedExperts,
    GatedSharedExpert,
    ExpertsOwnNorms,
}

/// Entries of a `tensors` block. `{model}` stands for what the model's names start with.
type Names = &'static [(&'static str, &'static str)];

#[derive(Clone, Copy)]
pub(crate) struct Family {
    /// Empty if it is only guessed from a spec.
    model_type: &'static str,
    class: &'static str,
    traits: &'static [Trait],
    /// Values for absent keys. A key that only some families read is here, if only as `null`.
    defaults: fn() -> Value,
    /// For a kind of layer, or any: a key, and where this family has it.
    moved: &'static [(&'static str, &'static str, &'static str)],
    /// Without `layer_types`: the kind of most layers, and the key and the default of the period with
    /// which one is full.
    pub pattern: Option<(&'static str, &'static str, u32)>,
    pub epsilon: f64,
    /// Otherwise the hidden size over the heads.
    pub head_dim: Option<u32>,
    /// Whether each head has its own keys and values unless the file says otherwise.
    pub kv_heads_are_heads: bool,
    pub window: Window,
    pub indexer_pairing: Option<Pairing>,
    pub routing: Routing,
    /// Whether a layer has no experts.
    pub is_dense: fn(&Config, u32) -> Reading<bool>,
    names: Names,
    /// Tensors that only predict further tokens, if they are not further layers.
    predictor: Option<&'static str>,
    wrapper: Option<&'static Wrapper>,
}

/// A multimodal checkpoint, of which the text model is served.
struct Wrapper {
    model_type: &'static str,
    class: &'static str,
    /// The `model_type` of its `text_config`.
    text: &'static str,
    under: &'static str,
    /// Beside the family's.
    names: Names,
    /// Its tensors for images and sound.
    unread: &'static [&'static str],
}

impl Family {
    pub fn of(config: &Config) -> Result<Family, ConfigError> {
        let unsupported = |line| ConfigError::Unsupported(vec![line]);
        let class =
            config.read("architectures", "", |classes| Some(classes[0].as_str()?.to_owned()));
        let (model_type, class) = (config.text("model_type"), class.value().ok());
        let wrapped = WRAPPERS.iter().filter_map(|wrapper| {
            let text = FAMILIES.iter().find(|family| family.model_type == wrapper.text)?;
            let (model_type, class) = (wrapper.model_type, wrapper.class);
            Some(Family { model_type, class, wrapper: Some(wrapper), ..*text })
        });
        let all: Vec<_> = FAMILIES.iter().copied().chain(wrapped).collect();
        let find = |name: &str, get: fn(&Family) -> &'static str| {
            all.iter().find(|family| get(family) == name).ok_or_else(|| unknown(name, config, &all))
        };
        let family = match (model_type.stated().map_err(unsupported)?, &class) {
            (None, Some(class)) => find(class, |family| family.class)?,
            _ => find(&model_type.value().map_err(unsupported)?, |family| family.model_type)?,
        };
        match class {
            // transformers spells some classes with more underscores than their releases do.
            Some(class) if class.replace('_', "") != family.class.replace('_', "") => {
                Err(ConfigError::Architecture {
                    found: quotable(&class),
                    reason: format!("only `{}` generates text as this family does", family.class),
                })
            }
            _ => Ok(*family),
        }
    }

    /// For a spec written by hand: the defaults of the known families that have its blocks.
    pub fn resembling(model: &Model) -> Family {
        let mut family = Family { model_type: "", ..LLAMA };
        for layer in &model.layers {
            match &layer.attention {
                Attention::Latent(_) => {
                    (family.epsilon, family.traits) = (LATENT_EPSILON, &[Trait::Latent]);
                }
                Attention::Grouped(block) => {
                    let is_qwen = block.qk_norm || block.qkv_bias && !block.output_bias;
                    family.window = match family.window {
                        _ if block.sliding_window.is_some() => Window::Always(None),
                        Window::Never if is_qwen => Window::Switched,
                        so_far => so_far,
                    };
                }
                Attention::DeltaNet(_) => {}
            }
            if let Ffn::Experts(block) = layer.ffn {
                family.routing = block.routing;
            }
        }
        family
    }

    pub fn is_known(&self) -> bool {
        !self.model_type.is_empty()
    }

    pub fn has(&self, wanted: Trait) -> bool {
        self.traits.contains(&wanted)
    }

    /// A setting that has no key, and that no tensor would contradict. A known family's is binding.
    pub fn says<V: Term>(&self, value: V) -> Said<V> {
        let written = format!("{:?}, which means {}", self.model_type, value.text());
        match self.is_known() {
            true => Said::because("model_type", &written, value),
            false => Said::by_family(value),
        }
    }

    /// The file as this family's code reads it.
    pub fn view(&self, config: &Config) -> Config {
        let text = config.text_model().filter(|_| self.wrapper.is_some() || !self.is_known());
        text.as_ref().unwrap_or(config).with_defaults((self.defaults)())
    }

    /// The keys that a layer of this kind has somewhere else.
    pub fn moved(&self, kind: &str) -> Vec<(&'static str, &'static str)> {
        let own = self.moved.iter().filter(|it| it.0.is_empty() || it.0 == kind);
        own.map(|&(_, from, to)| (from, to)).collect()
    }
}

fn quotable(name: &str) -> String {
    clipped(&name.escape_debug().to_string())
}

fn unknown(name: &str, config: &Config, all: &[Family]) -> ConfigError {
    let mut lines = missing::blocks(&config.text_model().unwrap_or(config.clone()));
    lines.extend(missing::unkeyed(name).map(|blocks| format!("not supported: {blocks}")));
    let known: Vec<_> = all.iter().map(|family| family.model_type).collect();
    let reason = match lines.is_empty() {
        false => format!("it needs blocks that Plimsoll lacks:{}", super::listed(&lines)),
        true => format!(
            "no key asks for a block that Plimsoll lacks, but only its code can say. A spec for it can \
             be written by hand; `import` knows {}",
            alternatives(&known)
        ),
    };
    ConfigError::Architecture { found: quotable(name), reason }
}
