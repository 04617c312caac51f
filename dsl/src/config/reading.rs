//! Which keys of a `config.json` make each block. A line here is all that a setting needs.

/// Finds one variant's part, for [`Block::when`].
macro_rules! variant {
    ($pattern:pat => $part:expr) => {
        |it| if let $pattern = Clone::clone(it) { Some($part) } else { None }
    };
}

mod attention;
mod ffn;
mod rope;

use plimsoll_capacity::Tokens;
use serde_json::json;

use super::block::Block;
use super::families::{Family, Trait};
use super::file::{Config, count};
use super::missing;
use super::said::{Reading, Said};
use crate::model::*;

/// Keys that change the mathematics of the families that have them, and are refused in the others.
const OWN_KEYS: &str = "
    attn_logit_softcapping final_logit_softcapping query_pre_attn_scalar swiglu_limit";

const FULL: &str = "full_attention";

/// A whole model, as its `config.json` describes it.
pub(crate) struct Blocks {
    pub model: Block<Model>,
    pub layers: Vec<Block<Layer>>,
    /// Choices that the file leaves open, for a spec's comments.
    pub notes: Vec<&'static str>,
}

impl Blocks {
    pub fn read(config: &Config, family: &Family, layers: usize) -> Blocks {
        let whole = Reader { config, family, layer: 0, layers };
        // Where rope differs by kind of layer, the full ones' decides how far the model reaches.
        let full = Reader { config: &config.for_layer(layers, &family.moved(FULL)), ..whole };
        let layer = |layer| {
            let kind = Reader { layer, ..whole }.kind().value().unwrap_or_default();
            let config = &config.for_layer(layer, &family.moved(&kind));
            Reader { config, layer, ..whole }.layer()
        };
        Blocks {
            model: whole.model(full.positions()),
            layers: (0..layers).map(layer).collect(),
            notes: full.notes(),
        }
    }

    /// How many layers there are to read.
    pub fn layer_count(config: &Config) -> Said<u32> {
        config.read("num_hidden_layers", "from 1 to 1,024", |value| {
            count(value).filter(|count| (1..=MAX_LAYERS as u32).contains(count))
        })
    }

    /// How many layers follow those, which only predict further tokens.
    pub fn predictor_count(config: &Config) -> Reading<usize> {
        let count = config.count("num_nextn_predict_layers").or(0).value()?;
        Ok(MAX_LAYERS.min(count as usize))
    }

    pub fn differences(&self, model: &Model) -> Vec<String> {
        let layers = self.layers.iter().zip(&model.layers);
        let layers = layers.flat_map(|(block, layer)| block.differences(layer));
        self.model.differences(model).into_iter().chain(layers).collect()
    }
}

struct Reader<'a> {
    config: &'a Config,
    family: &'a Family,
    layer: usize,
    layers: usize,
}

impl Reader<'_> {
    fn model(&self, positions: Said<Tokens>) -> Block<Model> {
        let (config, family) = (self.config, self.family);
        let norm = Block::<Rms>::new("rms")
            .set("eps", config.real("rms_norm_eps").or(family.epsilon), |it| it.eps)
            .set("offset", family.says(f64::from(family.has(Trait::GainsFromOne))), |it| it.offset)
            .unless("0");
        let scale = match config.count("hidden_size").value() {
            Ok(hidden) if family.has(Trait::ScaledEmbedding) => f64::from(hidden).sqrt(),
            _ => 1.0,
        };
        let cap = config.real(self.own("final_logit_softcapping")).or_none();
        let foreign = OWN_KEYS.split_whitespace().filter(|key| self.own(key).is_empty());
        let foreign = foreign.collect::<Vec<_>>().join(" ");
        let is_tied = config.flag("tie_word_embeddings").or(false);
        let has_indexer = config.read("index_topk", "", |_| Some(true));
        Block::<Model>::new("model")
            .set("vocab", config.count("vocab_size"), |it| it.vocab)
            .set("hidden", config.count("hidden_size"), |it| it.hidden)
            .bounds("positions", positions, |it| Tokens(it.positions), is_within)
            .block("norm", norm, |it| it.norm)
            .set("embedding_scale", family.says(scale), |it| it.embedding_scale)
            .unless("1")
            .set("logit_cap", cap, |it| it.logit_cap)
            .unless("none")
            // A fine-tune can hold a head of its own under a config that ties it.
            .bounds(
                "head",
                is_tied.map(head),
                |it| head(it.tied_head),
                |it, said| !it.tied_head || *said == head(true),
            )
            .holds("layers", Blocks::layer_count(config), |it| it.layers.len() as u32)
            .holds("indexer", has_indexer, |it| {
                it.layers.iter().any(|layer| matches!(layer.attention.keys(), Keys::Indexed(_)))
            })
            .only("this family's code ignores it", config, &foreign, &[])
            .refusing(self.strange_rope_kinds())
            .refusing(missing::blocks(config))
    }

    fn layer(&self) -> Block<Layer> {
        let family = self.family;
        Block::<Layer>::new("layers")
            .block("attention", self.attention(), |it| it.attention.clone())
            .block("keys", self.keys(), |it| it.attention.keys())
            .unless("all")
            .block("ffn", self.ffn(), |it| it.ffn)
            .flag("output_norms", family.says(family.has(Trait::OutputNorms)), |it| it.output_norms)
            .flag("stored_scale", family.says(family.has(Trait::StoredScale)), |it| it.stored_scale)
    }

    fn of_layer(&self, key: &str) -> Said<String> {
        self.config.of_layer(key, self.layer, self.layers)
    }

    /// A flag. Where the family's default is `true`, its code takes a `null` for `false`.
    fn switch(&self, key: &str) -> Said<bool> {
        let is_off = self.config.is_null(key) && self.config.has_default(key);
        if is_off { Said::because(key, "null", false) } else { self.config.flag(key) }
    }

    /// Keys that only some families' code reads; none, for the others.
    fn own<'k>(&self, keys: &'k str) -> &'k str {
        let first = keys.split(' ').next().unwrap_or_default();
        if !self.family.is_known() || self.config.has_default(first) { keys } else { "" }
    }
}

fn head(is_tied: bool) -> &'static str {
    if is_tied { "tied" } else { "untied" }
}

/// A spec's own yarn is compared with the file's apart, and may be rounded differently.
fn is_within(model: &Model, most: &Tokens) -> bool {
    let stretched = |rope: &Rope| match rope.scaling {
        Scaling::Yarn(yarn) => Yarn::positions(yarn.factor, yarn.original),
        Scaling::None | Scaling::Linear(_) | Scaling::Llama3(_) | Scaling::Long(_) => 0,
    };
    let ropes = model.layers.iter().filter_map(|layer| layer.attention.rope());
    model.positions <= ropes.map(stretched).fold(most.0, u64::max)
}
