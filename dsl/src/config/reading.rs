//! Which keys of a `config.json` make each block. A line here is all that a setting needs.

use plimsoll_capacity::Tokens;
use serde_json::json;

use super::block::Block;
use super::families::{Family, Window};
use super::file::{Config, count};
use super::said::{Reading, Said};
use crate::model::*;

/// Keys with which other architectures change the mathematics while keeping the same tensors.
const FOREIGN_KEYS: &str = "
    attention_chunk_size attention_multiplier attn_logit_softcapping clip_qkv
    dual_chunk_attention_config embedding_multiplier final_logit_softcapping logit_scale
    logits_scaling no_rope_layers query_pre_attn_scalar residual_multiplier scale_depth scale_emb
    swiglu_limit";

/// Finds one variant's part, for [`Block::when`].
macro_rules! variant {
    ($pattern:pat => $part:expr) => {
        |it| if let $pattern = *it { Some($part) } else { None }
    };
}

/// A whole model, as its `config.json` describes it.
pub(crate) struct Blocks {
    pub model: Block<Model>,
    pub layers: Vec<Block<Layer>>,
}

impl Blocks {
    pub fn read(config: &Config, family: &Family, layers: usize) -> Blocks {
        let reader = |layer| Reader { config, family, layer, layers };
        Blocks {
            model: reader(0).model(),
            layers: (0..layers).map(|layer| reader(layer).layer()).collect(),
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
    fn model(&self) -> Block<Model> {
        let config = self.config;
        let eps = config.real("rms_norm_eps").or(self.family.epsilon);
        let is_tied = config.flag("tie_word_embeddings").or(false);
        let has_indexer = config.read("index_topk", "", |_| Some(true));
        Block::<Model>::new("model")
            .set("vocab", config.count("vocab_size"), |it| it.vocab)
            .set("hidden", config.count("hidden_size"), |it| it.hidden)
            .bounds("positions", self.positions(), |it| Tokens(it.positions), is_within)
            .block("norm", Block::new("rms").set("eps", eps, |eps| *eps), |it| it.norm_eps)
            // A fine-tune can hold a head of its own under a config that ties it.
            .bounds(
                "head",
                is_tied.map(head),
                |it| head(it.tied_head),
                |it, said| !it.tied_head || *said == head(true),
            )
            .block("matrices", self.matrices(), |it| it.fp8)
            .unless("float")
            .holds("layers", Blocks::layer_count(config), |it| it.layers.len() as u32)
            .holds("indexer", has_indexer, |it| {
                it.layers.iter().any(|layer| matches!(layer.attention.keys(), Keys::Indexed(_)))
            })
            .only("causal attention", config, "is_causal", &[json!(true)])
            .only("sliding window", config, "use_sliding_window", &[json!(false)])
            .only("unsupported setting", config, FOREIGN_KEYS, &[])
    }

    /// Yarn is usually switched on without raising `max_position_embeddings`.
    fn positions(&self) -> Said<Tokens> {
        let yarn = (self.scaling_kind().value().ok().filter(|kind| kind == "yarn"))
            .and(self.config.real("rope.factor").value().ok().zip(self.original().value().ok()));
        let least = yarn.map_or(0, |(factor, original)| stretched(factor, original.0));
        self.config.tokens("max_position_embeddings").map(|trained| trained.max(Tokens(least)))
    }

    fn matrices(&self) -> Block<bool> {
        let config = self.config;
        let square = config.read("quantization_config.weight_block_size", "a list", |sides| {
            Some(format!("{:?}", sides.as_array()?.iter().map(count).collect::<Option<Vec<_>>>()?))
        });
        let fp8 = Block::new("fp8")
            .holds("block size", square.or("the whole tensor".to_owned()), |()| {
                format!("{:?}", [FP8_BLOCK; 2])
            })
            .only("fp8 format", config, "quantization_config.fmt", &[json!("e4m3")]);
        let method = config.text("quantization_config.quant_method").or("none".to_owned());
        let float = Block::new("float").when("none", variant!(false => ()));
        Block::one_of("matrices", method, vec![float, fp8.when("fp8", variant!(true => ()))])
    }

    fn layer(&self) -> Block<Layer> {
        let kind = if self.family.is_latent { "latent" } else { "gqa" };
        let kinds = vec![
            self.grouped().when("gqa", variant!(Attention::Grouped(block) => block)),
            self.latent().when("latent", variant!(Attention::Latent(block) => block)),
        ];
        let attention = Block::one_of("attention", Said::by_family(kind.into()), kinds);
        Block::<Layer>::new("layers")
            .block("attention", attention, |it| it.attention)
            .block("keys", self.keys(), |it| it.attention.keys())
            .unless("all")
            .block("ffn", self.ffn(), |it| it.ffn)
    }

    fn of_layer(&self, key: &str) -> Said<String> {
        self.config.of_layer(key, self.layer, self.layers)
    }

    fn grouped(&self) -> Block<Grouped> {
        let (config, family) = (self.config, self.family);
        let heads = config.count("num_attention_heads");
        let mut kv_heads = config.count("num_key_value_heads");
        if family.kv_heads_are_heads {
            kv_heads = kv_heads.usually(heads.value());
        }
        let share = || Ok(config.count("hidden_size").value()? / heads.value()?.max(1));
        let head_dim = config.count("head_dim").usually(family.head_dim.map_or_else(share, Ok));
        let bias = config.flag("attention_bias").usually(Ok(false));
        let output_bias = bias.value() == Ok(true) && !family.has_qkv_bias;
        let qkv_bias = if family.has_qkv_bias { bias.always(true) } else { bias };
        let pairing = self.pairing("rope_interleave rope_interleaved").or(Pairing::Halves);
        let refused = if matches!(family.window, Window::Never) { "sliding_window" } else { "" };
        Block::<Grouped>::new("gqa")
            .set("heads", heads, |it| it.heads)
            .set("kv_heads", kv_heads, |it| it.kv_heads)
            .set("head_dim", head_dim, |it| it.head_dim)
            .block("rope", self.rope(pairing.always(Pairing::Halves)), |it| it.rope)
            .set("qkv_bias", qkv_bias, |it| it.qkv_bias)
            .unless("false")
            .set("output_bias", Said::by_family(output_bias), |it| it.output_bias)
            .unless("false")
            .set("qk_norm", Said::by_family(family.has_qk_norm), |it| it.qk_norm)
            .unless("false")
            .set("sliding_window", self.sliding_window(), |it| it.sliding_window)
            .unless("none")
            .holds("reach", self.of_layer("layer_types"), |it| {
                if it.sliding_window.is_some() { "sliding_attention" } else { "full_attention" }
                    .into()
            })
            .only("sliding window", config, refused, &[])
    }

    fn sliding_window(&self) -> Said<Option<u64>> {
        const KEY: &str = "sliding_window";
        let config = self.config;
        let is_full = self.of_layer("layer_types").stated() == Ok(Some("full_attention".into()));
        match self.family.window {
            Window::Never | Window::Switched => {
                Said::because("model_type", "a family without one", None)
            }
            Window::Always(_) if is_full => Said::by_family(None),
            Window::Always(_) if config.is_null(KEY) => Said::because(KEY, "null", None),
            Window::Always(usual) => {
                let rows =
                    |value: &_| count(value).filter(|&rows| rows > 0).map(|rows| Some(rows.into()));
                config.read(KEY, "a positive whole number", rows).or(Some(usual))
            }
        }
    }

    fn latent(&self) -> Block<Latent> {
        let config = self.config;
        let pairing = self.pairing("rope_interleave").or(Pairing::Neighbours);
        Block::<Latent>::new("latent")
            .set("heads", config.count("num_attention_heads"), |it| it.heads)
            .set("q_rank", config.count("q_lora_rank"), |it| it.q_rank)
            .set("kv_rank", config.count("kv_lora_rank"), |it| it.kv_rank)
            .set("nope_dim", config.count("qk_nope_head_dim"), |it| it.nope_dim)
            .set("rope_dim", config.count("qk_rope_head_dim"), |it| it.rope_dim)
            .set("value_dim", config.count("v_head_dim"), |it| it.value_dim)
            .block("rope", self.rope(pairing), |it| it.rope)
            .only("attention bias", config, "attention_bias", &[json!(false)])
            .only("sliding window", config, "sliding_window", &[])
    }

    fn keys(&self) -> Block<Keys> {
        let config = self.config;
        let pairing = self.pairing("indexer_rope_interleave").or(self.family.indexer_pairing);
        let indexer = Block::<Indexer>::new("indexer")
            .set("heads", config.count("index_n_heads"), |it| it.heads)
            .set("head_dim", config.count("index_head_dim"), |it| it.head_dim)
            .set("top_k", config.count("index_topk").or(2_048), |it| it.top_k)
            .set("pairing", pairing, |it| it.pairing)
            .unless("halves");
        let cases = vec![
            Block::new("all").when("none", variant!(Keys::All => ())),
            Block::new("shared").when("shared", variant!(Keys::Shared => ())),
            indexer.when("full", variant!(Keys::Indexed(block) => block)),
        ];
        let kind = match config.count("index_n_heads").stated() {
            Ok(None) if self.family.indexer_pairing.is_none() => Said::by_family("none".into()),
            _ => self.of_layer("indexer_types").usually(self.usual_keys()),
        };
        Block::one_of("keys", kind, cases)
    }

    /// The older spellings of `indexer_types`.
    fn usual_keys(&self) -> Reading<String> {
        if self.family.indexer_pairing.is_none() {
            return Ok("none".into());
        }
        let config = self.config;
        let kind = "`F` (full) or `S` (shared) for each layer";
        let marked = config.read("index_topk_pattern", kind, |pattern| {
            let marks: Vec<_> = match pattern.as_str() {
                Some(initials) => initials.chars().map(String::from).collect(),
                None => serde_json::from_value(pattern.clone()).ok()?,
            };
            match &*marks.get(self.layer).filter(|_| marks.len() == self.layers)?.to_lowercase() {
                "f" | "full" => Some(true),
                "s" | "shared" => Some(false),
                _ => None,
            }
        });
        let periodic = || {
            let every = config.count("index_topk_freq").or(1).value()?.max(1);
            let offset = config.count("index_skip_topk_offset").or(2).value()?;
            Ok((self.layer as u32 + 1).saturating_sub(offset).is_multiple_of(every))
        };
        Ok(if marked.usually(periodic()).value()? { "full" } else { "shared" }.into())
    }

    fn pairing(&self, keys: &str) -> Said<Pairing> {
        let pairing = |interleaves| if interleaves { Pairing::Neighbours } else { Pairing::Halves };
        self.config.flag(keys).map(pairing)
    }

    fn rope(&self, pairing: Said<Pairing>) -> Block<Rope> {
        let config = self.config;
        let share = "partial_rotary_factor rope.partial_rotary_factor";
        Block::<Rope>::new("rope")
            .set("theta", config.real("rope_theta rope.rope_theta").or(10_000.0), |it| it.theta)
            .set("pairing", pairing, |it| it.pairing)
            .unless("halves")
            .block("scaling", self.scaling(), |it| it.scaling)
            .unless("none")
            .only("rope's share of a head", config, share, &[json!(1)])
            .only(
                "rope by kind of layer",
                config,
                "rope.full_attention rope.sliding_attention",
                &[],
            )
    }

    fn scaling_kind(&self) -> Said<String> {
        self.config.text("rope.rope_type rope.type").or("default".to_owned())
    }

    fn original(&self) -> Said<Tokens> {
        let keys = "rope.original_max_position_embeddings original_max_position_embeddings";
        self.config.tokens(keys).or_else(self.config.tokens("max_position_embeddings"))
    }

    fn scaling(&self) -> Block<Scaling> {
        let config = self.config;
        let factor = config.real("rope.factor");
        // The factor, the original positions, and the kind's own numbers.
        let stretching =
            |name| {
                Block::<(f64, u64, [f64; 3])>::new(name)
                    .set("factor", factor.clone(), |it| it.0)
                    .set("original", self.original(), |it| Tokens(it.1))
            };
        let llama3 = stretching("llama3")
            .optional("low_frequency", config.real("rope.low_freq_factor"), |it| it.2[0])
            .optional("high_frequency", config.real("rope.high_freq_factor"), |it| it.2[1])
            .when(
                "llama3",
                variant!(Scaling::Llama3 { factor, low_frequency, high_frequency, original }
                => (factor, original, [low_frequency, high_frequency, 0.0])),
            );
        let amplitude = factor.value().ok().map(yarn_amplitude);
        let yarn = stretching("yarn")
            .optional("beta_fast", config.real("rope.beta_fast").or(32.0), |it| it.2[0])
            .optional("beta_slow", config.real("rope.beta_slow").or(1.0), |it| it.2[1])
            .optional("amplitude", config.real("rope.attention_factor").or(amplitude), |it| it.2[2])
            .only("yarn's rounding", config, "rope.truncate", &[json!(true)])
            .only("yarn's other amplitudes", config, "rope.mscale rope.mscale_all_dim", &[])
            .when(
                "yarn",
                variant!(Scaling::Yarn { factor, beta_fast, beta_slow, amplitude, original }
                => (factor, original, [beta_fast, beta_slow, amplitude])),
            );
        let none = Block::new("none").when("default", variant!(Scaling::None => ()));
        Block::one_of("scaling", self.scaling_kind(), vec![none, llama3, yarn])
    }

    fn ffn(&self) -> Block<Ffn> {
        let config = self.config;
        let usual = (self.family.is_dense)(config, self.layer as u32);
        let usual = usual.map(|is_dense| if is_dense { "dense" } else { "sparse" }.into());
        let name = config.word("hidden_act hidden_activation", Activation::IN_CONFIGS);
        let name = name.or(Activation::Silu);
        let gated =
            Block::<(Activation, u32)>::new(name.value().unwrap_or(Activation::Silu).block())
                .holds("activation", name.clone(), |it| it.0)
                .set("width", config.count("intermediate_size"), |it| it.1);
        let cases = vec![
            self.experts().when("sparse", variant!(Ffn::Experts(block) => block)),
            gated.when("dense", variant!(Ffn::Gated { activation, width } => (activation, width))),
        ];
        let known: Vec<_> = Activation::IN_CONFIGS.iter().map(|(name, _)| json!(name)).collect();
        Block::one_of("ffn", self.of_layer("mlp_layer_types").usually(usual), cases)
            .only("activation", config, "hidden_act hidden_activation", &known)
            .only("feed-forward bias", config, "mlp_bias", &[json!(false)])
    }

    fn experts(&self) -> Block<Experts> {
        let (config, routing) = (self.config, self.family.routing);
        let scoring = [("softmax", Routing::Softmax), ("sigmoid", Routing::BiasedSigmoid)];
        let method = [("greedy", Routing::Softmax), ("noaux_tc", Routing::BiasedSigmoid)];
        let (scale, shared) =
            (config.real("routed_scaling_factor"), config.real("n_shared_experts"));
        let (normalise, scale, shared) = match routing {
            Routing::Softmax => (false, scale.or(1.0).always(1.0), shared.always(0.0)),
            Routing::BiasedSigmoid => (true, scale.or(2.5), shared.usually(Ok(1.0))),
        };
        let width = config.count("moe_intermediate_size");
        let shared = match width.value() {
            Ok(width) => shared.map(|count| count * f64::from(width)),
            Err(_) => Said::by_family(0.0),
        };
        let count = config.count("num_experts num_local_experts n_routed_experts");
        Block::<Experts>::new("experts")
            .set("count", count, |it| it.count)
            .set("active", config.count("num_experts_per_tok"), |it| it.active)
            .set("width", width, |it| it.width)
            .set("routing", config.word("scoring_func", &scoring).always(routing), |it| it.routing)
            .holds("routing", config.word("topk_method", &method), |it| it.routing)
            .set("normalise", config.flag("norm_topk_prob").or(normalise), |it| it.normalise)
            .set("scale", scale, |it| it.scale)
            .unless("1")
            .set("shared_width", shared, |it| it.shared_width.unwrap_or(0).into())
            .unless("0")
            .only(
                "experts' activation",
                config,
                "hidden_act hidden_activation",
                &[json!("silu"), json!("swish")],
            )
            .only("expert groups", config, "n_group topk_group", &[json!(1)])
    }
}

fn head(is_tied: bool) -> &'static str {
    if is_tied { "tied" } else { "untied" }
}

/// A spec's own yarn is compared with the file's apart, and may be rounded differently.
fn is_within(model: &Model, most: &Tokens) -> bool {
    let own = match model.layers[0].attention.rope().scaling {
        Scaling::Yarn { factor, original, .. } => stretched(factor, original),
        Scaling::None | Scaling::Llama3 { .. } => 0,
    };
    model.positions <= most.0.max(own)
}

/// The positions that yarn stretches `original` to.
fn stretched(factor: f64, original: u64) -> u64 {
    (original as f64 * factor) as u64
}
