//! A layer's `attention` and `keys`.

use super::super::families::Window;
use super::super::said::Term;
use super::*;

impl Reader<'_> {
    /// The layer's entry of `layer_types`.
    pub(super) fn kind(&self) -> Said<String> {
        let usual = self.family.pattern.map(|(kind, key, period)| {
            let period = self.config.count(key).or(period);
            let ends = self.family.has(Trait::EndsFull) && self.layer + 1 == self.layers;
            let is_full = |period| ends || (self.layer as u32 + 1).is_multiple_of(period);
            period.map(|period| if is_full(period) { FULL } else { kind }.to_owned())
        });
        let listed = self.of_layer("layer_types");
        usual.map_or(listed.clone(), |usual| listed.or_else(usual))
    }

    fn is(&self, kind: &str) -> bool {
        self.kind().value().is_ok_and(|own| own == kind)
    }

    pub(super) fn attention(&self) -> Block<Attention> {
        let has_states = self.family.pattern.is_some_and(|it| it.0 == "linear_attention");
        let word = match self.family.has(Trait::Latent) {
            true => "latent",
            false if has_states && self.is("linear_attention") => "delta_net",
            false => "gqa",
        };
        let kinds = vec![
            self.grouped().when("gqa", variant!(Attention::Grouped(block) => block)),
            self.latent().when("latent", variant!(Attention::Latent(block) => block)),
            self.delta_net().when("delta_net", variant!(Attention::DeltaNet(block) => block)),
        ];
        Block::one_of("attention", Said::by_family(word.into()), kinds)
    }

    fn grouped(&self) -> Block<Grouped> {
        let (config, family) = (self.config, self.family);
        let has = |it| Said::by_family(family.has(it));
        let heads = config.count("num_attention_heads");
        let shares = config.flag(self.own("attention_k_eq_v")).map(|it| it && self.is(FULL));
        let shares = shares.usually(Ok(false));
        let global = if shares.value() == Ok(true) { "num_global_key_value_heads" } else { "" };
        let mut kv_heads = config.count(global).or_else(config.count("num_key_value_heads"));
        if family.kv_heads_are_heads {
            kv_heads = kv_heads.usually(heads.value());
        }
        let share = || Ok(config.count("hidden_size").value()? / heads.value()?.max(1));
        let head_dim = config.count("head_dim").usually(family.head_dim.map_or_else(share, Ok));
        let bias = config.flag("attention_bias").usually(Ok(false));
        let output_bias = bias.value() == Ok(true) && !family.has(Trait::NoOutputBias);
        let qkv_bias = if family.has(Trait::QkvBias) { bias.always(true) } else { bias };
        let qk_norm = config.flag(self.own("use_qk_norm")).usually(Ok(family.has(Trait::QkNorm)));
        let pairing = self.pairing("rope_interleave rope_interleaved").or(Pairing::Halves);
        let rope = self.rope(pairing.always(Pairing::Halves), head_dim.value().ok());
        let scale = config.real(self.own("query_pre_attn_scalar")).map(|it| it.sqrt().recip());
        let scale = match family.has(Trait::UnscaledScores) {
            true => family.says(Some(1.0)),
            false if family.is_known() => scale.or_none(),
            false => scale.map(Some).usually(Ok(None)),
        };
        let cap = config.real(self.own("attn_logit_softcapping")).or_none();
        let refused = if matches!(family.window, Window::Never) { "sliding_window" } else { "" };
        Block::<Grouped>::new("gqa")
            .set("heads", heads, |it| it.heads)
            .set("kv_heads", kv_heads, |it| it.kv_heads)
            .set("head_dim", head_dim, |it| it.head_dim)
            .block("rope", rope, |it| it.rope.clone())
            .flag("qkv_bias", qkv_bias, |it| it.qkv_bias)
            .flag("output_bias", Said::by_family(output_bias), |it| it.output_bias)
            .flag("qk_norm", qk_norm, |it| it.qk_norm)
            .flag("value_norm", family.says(family.has(Trait::ValueNorm)), |it| it.value_norm)
            .flag("keys_as_values", shares, |it| it.keys_as_values)
            .set("sliding_window", self.sliding_window(), |it| it.sliding_window.map(Tokens))
            .unless("none")
            .bounds(
                "score_scale",
                scale,
                |it| it.score_scale,
                |it, said| is_same_scale([it.score_scale, *said], it.head_dim),
            )
            .unless("none")
            .set("score_cap", cap, |it| it.score_cap)
            .unless("none")
            .flag("sinks", has(Trait::Sinks), |it| it.sinks)
            .flag("gated", has(Trait::GatedAttention), |it| it.gated)
            .holds("reach", self.kind(), |it| {
                if it.sliding_window.is_some() { "sliding_attention" } else { FULL }.into()
            })
            .only("sliding window", config, refused, &[])
    }

    fn sliding_window(&self) -> Said<Option<Tokens>> {
        const KEY: &str = "sliding_window";
        let config = self.config;
        match self.family.window {
            Window::Never | Window::Switched => {
                Said::because("model_type", "a family without one", None)
            }
            Window::Always(_) if self.is(FULL) => Said::by_family(None),
            Window::Always(_) if config.is_null(KEY) => Said::because(KEY, "null", None),
            Window::Always(usual) => {
                let rows = |value: &_| {
                    count(value).filter(|&rows| rows > 0).map(|rows| Some(Tokens(rows.into())))
                };
                config.read(KEY, "a positive whole number", rows).or(Some(usual.map(Tokens)))
            }
        }
    }

    fn latent(&self) -> Block<Latent> {
        let config = self.config;
        let mut pairing = self.pairing("rope_interleave").or(Pairing::Neighbours);
        if self.family.has(Trait::NeighbourPairs) {
            pairing = pairing.always(Pairing::Neighbours);
        }
        let [nope_dim, rope_dim] =
            ["qk_nope_head_dim", "qk_rope_head_dim"].map(|key| config.count(key));
        let dim: f64 = [&nope_dim, &rope_dim].iter().flat_map(|it| it.value()).map(f64::from).sum();
        let scale = self.sharpening().map(|factor| factor.map(|factor| factor / dim.sqrt()));
        let is_plain = self.is_unscaled();
        Block::<Latent>::new("latent")
            .set("heads", config.count("num_attention_heads"), |it| it.heads)
            .set("q_rank", config.count("q_lora_rank"), |it| it.q_rank)
            .set("kv_rank", config.count("kv_lora_rank"), |it| it.kv_rank)
            .set("nope_dim", nope_dim, |it| it.nope_dim)
            .set("rope_dim", rope_dim, |it| it.rope_dim)
            .set("value_dim", config.count("v_head_dim"), |it| it.value_dim)
            .block("rope", self.rope(pairing, None), |it| it.rope.clone())
            .bounds(
                "score_scale",
                scale,
                |it| it.score_scale,
                move |it, said| {
                    is_same_scale([it.score_scale, *said], it.nope_dim + it.rope_dim)
                        || is_plain && matches!(it.rope.scaling, Scaling::Yarn(_))
                },
            )
            .unless("none")
            .only("attention bias", config, "attention_bias", &[json!(false)])
            .only("sliding window", config, "sliding_window", &[])
    }

    fn delta_net(&self) -> Block<DeltaNet> {
        let config = self.config;
        Block::<DeltaNet>::new("delta_net")
            .set("key_heads", config.count("linear_num_key_heads"), |it| it.key_heads)
            .set("value_heads", config.count("linear_num_value_heads"), |it| it.value_heads)
            .set("key_dim", config.count("linear_key_head_dim"), |it| it.key_dim)
            .set("value_dim", config.count("linear_value_head_dim"), |it| it.value_dim)
            .set("taps", config.count("linear_conv_kernel_dim"), |it| it.taps)
            .holds("reach", self.kind(), |_| "linear_attention".into())
            .only(
                "convolution's activation",
                config,
                "hidden_act",
                &[json!("silu"), json!("swish")],
            )
    }

    pub(super) fn keys(&self) -> Block<Keys> {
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
        self.switch(keys).map(pairing)
    }
}

/// Where none is given, scores are divided by the root of `dim`.
fn is_same_scale(scales: [Option<f64>; 2], dim: u32) -> bool {
    let [one, other] = scales.map(|scale| scale.unwrap_or(f64::from(dim).sqrt().recip()));
    one.is_same(&other)
}
