//! A layer's `rope`, and the positions that follow from it.

use super::super::said::Term;
use super::*;

/// Every key of rope's parameters that is read, or is known to change nothing for text.
const KEYS: &str = "
    rope_type type rope_theta partial_rotary_factor factor original_max_position_embeddings
    low_freq_factor high_freq_factor beta_fast beta_slow truncate attention_factor attn_factor
    mscale mscale_all_dim extrapolation_factor short_factor long_factor
    finetuned mrope_section mrope_interleaved";

const SHARE: &str = "partial_rotary_factor rope.partial_rotary_factor";

impl Reader<'_> {
    /// `head_dim` is given where rope may cover a part of the head.
    pub(super) fn rope(&self, pairing: Said<Pairing>, head_dim: Option<u32>) -> Block<Rope> {
        let config = self.config;
        // Proportional rope spans the whole head, and turns only its share of the pairs.
        let (for_width, for_pairs, refused) = match (head_dim, self.scaling_kind().value()) {
            (Some(_), Ok(kind)) if kind == "proportional" => ("", SHARE, ""),
            (Some(_), _) if !self.own(SHARE).is_empty() => (SHARE, "", ""),
            _ => ("", "", SHARE),
        };
        let part = |keys, whole: u32| {
            let part = |share| Some((f64::from(whole) * share) as u32).filter(|&it| it != whole);
            config.real(keys).map(part).or(Some(None))
        };
        let dim = head_dim.unwrap_or(0);
        let divides = if for_pairs.is_empty() { "" } else { "rope.factor" };
        Block::<Rope>::new("rope")
            .set("theta", config.real("rope_theta rope.rope_theta").or(10_000.0), |it| it.theta)
            .set("pairing", pairing, |it| it.pairing)
            .unless("halves")
            .set("width", part(for_width, dim), |it| it.width)
            .unless("none")
            .set("pairs", part(for_pairs, dim / 2), |it| it.pairs)
            .unless("none")
            .block("scaling", self.scaling(), |it| it.scaling.clone())
            .unless("none")
            .only("rope's share of a head", config, refused, &[json!(1)])
            .only("scaled proportional rope", config, divides, &[json!(1)])
            .refusing(config.strangers("rope_scaling rope_parameters", KEYS))
    }

    /// In a family whose rope differs by kind of layer, what is given for no kind.
    pub(super) fn strange_rope_kinds(&self) -> Vec<String> {
        let is_by_kind =
            self.family.moved("full_attention").iter().any(|it| it.0 == "rope_parameters");
        let objects = if is_by_kind { "rope_parameters" } else { "" };
        self.config.strangers(objects, "full_attention sliding_attention")
    }

    fn scaling_kind(&self) -> Said<String> {
        let is_long =
            |kind: &str| self.family.has(Trait::OnlyLongRope) && ["su", "yarn"].contains(&kind);
        let kind = |kind: &serde_json::Value| {
            Some(kind.as_str().map(|it| if is_long(it) { "longrope" } else { it })?.to_owned())
        };
        self.config.read("rope.rope_type rope.type", "a string", kind).or("default".to_owned())
    }

    fn is_scaled_by(&self, kind: &str) -> bool {
        self.scaling_kind().value().is_ok_and(|own| own == kind)
    }

    pub(super) fn is_unscaled(&self) -> bool {
        self.is_scaled_by("default")
    }

    fn original(&self) -> Said<Tokens> {
        let keys = "rope.original_max_position_embeddings original_max_position_embeddings";
        self.config.tokens(keys).or_else(self.config.tokens("max_position_embeddings"))
    }

    /// Yarn is usually switched on without raising `max_position_embeddings`.
    pub(super) fn positions(&self) -> Said<Tokens> {
        let yarn = self.config.real("rope.factor").value().ok().zip(self.original().value().ok());
        let yarn = yarn.filter(|_| self.is_scaled_by("yarn"));
        let least = yarn.map_or(0, |(factor, original)| Yarn::positions(factor, original.0));
        self.config.tokens("max_position_embeddings").map(|trained| trained.max(Tokens(least)))
    }

    /// An operator may add yarn to a rope that the file does not scale, from positions that it has.
    fn scaling(&self) -> Block<Scaling> {
        let config = self.config;
        let linear =
            Block::<f64>::new("linear").set("factor", config.real("rope.factor"), |it| *it);
        let cases = vec![
            Block::new("none").when("default", variant!(Scaling::None => ())),
            linear.when("linear", variant!(Scaling::Linear(factor) => factor)),
            self.llama3().when("llama3", variant!(Scaling::Llama3(block) => block)),
            self.yarn().when("yarn", variant!(Scaling::Yarn(block) => block)),
            self.long().when("longrope", variant!(Scaling::Long(block) => block)),
        ];
        let kind = self.scaling_kind().map(|kind| kind.replace("proportional", "default"));
        let trained = config.tokens("max_position_embeddings").value().map_or(u64::MAX, |it| it.0);
        let is_unscaled = self.is_unscaled();
        Block::one_of("scaling", kind, cases).except(
            move |it| matches!(it, Scaling::Yarn(yarn) if is_unscaled && yarn.original <= trained),
        )
    }

    fn llama3(&self) -> Block<Llama3> {
        let config = self.config;
        Block::<Llama3>::new("llama3")
            .set("factor", config.real("rope.factor"), |it| it.factor)
            .set("original", self.original(), |it| Tokens(it.original))
            .optional("low_frequency", config.real("rope.low_freq_factor"), |it| it.low_frequency)
            .optional("high_frequency", config.real("rope.high_freq_factor"), |it| {
                it.high_frequency
            })
    }

    /// Yarn's amplitude for a weight.
    fn amplitude(&self, weight: f64) -> f64 {
        Yarn::amplitude(self.config.real("rope.factor").value().unwrap_or(1.0), weight)
    }

    /// What yarn multiplies latent attention's scores by.
    pub(super) fn sharpening(&self) -> Said<Option<f64>> {
        let keys = if self.is_scaled_by("yarn") { "rope.mscale_all_dim" } else { "" };
        self.config.real(keys).map(|weight| self.amplitude(weight).powi(2)).or_none()
    }

    fn yarn(&self) -> Block<Yarn> {
        let (config, usual) = (self.config, self.amplitude(1.0));
        let [own, all] = ["rope.mscale", "rope.mscale_all_dim"].map(|key| config.real(key));
        let weights = own.value().ok().zip(all.value().ok()).filter(|it| it.0 > 0.0 && it.1 > 0.0);
        // Engines agree on these two only where latent attention has both.
        let (weighed, refused) = match weights.filter(|_| self.family.has(Trait::Latent)) {
            Some((_, all)) => (own.map(|own| self.amplitude(own) / self.amplitude(all)), ""),
            None => (config.real(""), "rope.mscale rope.mscale_all_dim"),
        };
        let disputed = config.real("rope.attn_factor").map(|factor| factor * usual);
        let amplitude = config.real("rope.attention_factor").or_else(weighed);
        let may_be_usual = amplitude.stated() == Ok(None);
        let beside = if may_be_usual { "" } else { "rope.attn_factor" };
        let amplitude = amplitude.or_else(disputed).or(usual);
        let is_written = amplitude.stated() != Ok(None);
        Block::<Yarn>::new("yarn")
            .set("factor", config.real("rope.factor"), |it| it.factor)
            .set("original", self.original(), |it| Tokens(it.original))
            .optional("beta_fast", config.real("rope.beta_fast").or(32.0), |it| it.beta_fast)
            .optional("beta_slow", config.real("rope.beta_slow").or(1.0), |it| it.beta_slow)
            .set("truncate", config.flag("rope.truncate").or(true), |it| it.truncate)
            .unless("true")
            .bounds(
                "amplitude",
                amplitude,
                |it| it.amplitude,
                move |it, said| {
                    it.amplitude.is_same(said) || may_be_usual && it.amplitude.is_same(&usual)
                },
            )
            .unless(&if is_written { String::new() } else { usual.text() })
            .only("yarn's other amplitudes", config, refused, &[])
            .only("yarn's other amplitudes", config, beside, &[json!(1)])
            .only("yarn's extrapolation", config, "rope.extrapolation_factor", &[json!(1)])
    }

    fn long(&self) -> Block<LongRope> {
        let config = self.config;
        let divisors = |key| {
            config.read(key, "a list of numbers", |list| {
                list.as_array()?.iter().map(|it| it.as_f64()).collect::<Option<Vec<_>>>()
            })
        };
        let original = self.original().value().map_or(1.0, |it| it.0 as f64);
        let stretch = config.real("max_position_embeddings").map(|most| most / original);
        let usual = config.real("rope.factor").or_else(stretch);
        let usual = usual.map(|factor| (1.0 + factor.max(1.0).ln() / original.ln()).sqrt());
        Block::<LongRope>::new("longrope")
            .holds("original", config.tokens("original_max_position_embeddings"), |it| {
                Tokens(it.original)
            })
            .set("original", self.original(), |it| Tokens(it.original))
            .set("amplitude", config.real("rope.attention_factor").or_else(usual), |it| {
                it.amplitude
            })
            .set("short", divisors("rope.short_factor"), |it| it.short.clone())
            .set("long", divisors("rope.long_factor"), |it| it.long.clone())
    }

    pub(super) fn notes(&self) -> Vec<&'static str> {
        let has_factor = matches!(self.config.real("rope.attn_factor").stated(), Ok(Some(_)));
        let notes = [
            (
                self.is_scaled_by("yarn") && has_factor,
                "Yarn's `amplitude` includes `attn_factor`, as in vLLM and SGLang. transformers ignores \
                 that key:\nremove `amplitude` to get its answers.",
            ),
            (
                self.is_scaled_by("longrope"),
                "A deployment whose context is beyond `original` uses `long` for every request, so that \
                 cached keys stay\nvalid. transformers uses `short` until a sequence passes `original`.",
            ),
        ];
        notes.into_iter().filter_map(|(applies, note)| applies.then_some(note)).collect()
    }
}
