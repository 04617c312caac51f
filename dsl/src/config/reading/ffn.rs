//! A layer's `ffn`.

use super::super::said::Term;
use super::*;

/// Each activation, under the names that transformers gives it.
const ACTIVATIONS: &[(&str, Activation)] = &[
    ("silu", Activation::Silu),
    ("swish", Activation::Silu),
    ("gelu_pytorch_tanh", Activation::Gelu),
    ("gelu_new", Activation::Gelu),
];

impl Reader<'_> {
    pub(super) fn ffn(&self) -> Block<Ffn> {
        let config = self.config;
        let usual = (self.family.is_dense)(config, self.layer as u32);
        let usual = usual.map(|is_dense| if is_dense { "dense" } else { "sparse" }.into());
        let activation =
            config.word("hidden_act hidden_activation", ACTIVATIONS).or(Activation::Silu);
        let name = activation.value().unwrap_or(Activation::Silu).text();
        let gated = Block::<(Activation, u32)>::new(name)
            .holds("activation", activation.clone(), |it| it.0)
            .set("width", config.count("intermediate_size"), |it| it.1);
        let cases = vec![
            self.experts(activation.clone()).when("sparse", variant!(Ffn::Experts(block) => block)),
            gated.when("dense", variant!(Ffn::Gated { activation, width } => (activation, width))),
        ];
        Block::one_of("ffn", self.of_layer("mlp_layer_types").usually(usual), cases)
            .refusing(Vec::from_iter(activation.value().err()))
            .only("feed-forward bias", config, "mlp_bias", &[json!(false)])
    }

    fn experts(&self, activation: Said<Activation>) -> Block<Experts> {
        let (config, family, routing) = (self.config, self.family, self.family.routing);
        let has = |it| Said::by_family(family.has(it));
        let limit = config.real(self.own("swiglu_limit"));
        let activation = limit.map(|limit| Activation::Clamped(limit as f32)).or_else(activation);
        let scoring = [("softmax", Routing::Softmax), ("sigmoid", Routing::BiasedSigmoid)];
        let method = [("greedy", Routing::Softmax), ("noaux_tc", Routing::BiasedSigmoid)];
        let (scale, normalise) =
            (config.real("routed_scaling_factor"), self.switch("norm_topk_prob"));
        let (normalise, scale) = match routing {
            Routing::BiasedSigmoid => (normalise.or(true), scale.or(2.5)),
            Routing::Softmax | Routing::ScaledSoftmax if family.has(Trait::NormalisedExperts) => {
                (family.says(true), scale.or(1.0).always(1.0))
            }
            Routing::Softmax | Routing::ScaledSoftmax => {
                (normalise.or(false), scale.or(1.0).always(1.0))
            }
        };
        let [groups, kept] = ["n_group", "topk_group"].map(|key| config.count(key).or(1));
        let count = config.count("num_experts num_local_experts n_routed_experts");
        Block::<Experts>::new("experts")
            .set("count", count, |it| it.count)
            .set("active", config.count("num_experts_per_tok"), |it| it.active)
            .set("width", config.count("moe_intermediate_size"), |it| it.width)
            .set("activation", activation, |it| it.activation)
            .unless("swiglu")
            .flag("bias", has(Trait::BiasedExperts), |it| it.bias)
            .set("routing", config.word("scoring_func", &scoring).always(routing), |it| it.routing)
            .holds("routing", config.word("topk_method", &method), |it| it.routing)
            .set("groups", groups, |it| it.groups)
            .unless("1")
            .set("kept_groups", kept, |it| it.kept_groups)
            .unless("1")
            .set("normalise", normalise, |it| it.normalise)
            .set("scale", scale, |it| it.scale)
            .unless("1")
            .set("shared_width", self.shared_width(), |it| it.shared_width.unwrap_or(0).into())
            .unless("0")
            .flag("shared_gate", has(Trait::GatedSharedExpert), |it| it.shared_gate)
            .flag("own_norms", has(Trait::ExpertsOwnNorms), |it| it.own_norms)
            .only("clamped activation", config, "swiglu_alpha", &[json!(1.702)])
    }

    fn shared_width(&self) -> Said<f64> {
        let config = self.config;
        let count = match self.family.routing {
            Routing::BiasedSigmoid => config.real("n_shared_experts").usually(Ok(1.0)),
            Routing::Softmax | Routing::ScaledSoftmax => {
                config.real("n_shared_experts").always(0.0)
            }
        };
        let counted = match config.real("moe_intermediate_size").value() {
            Ok(width) => count.map(|count| count * width),
            Err(_) => Said::by_family(0.0),
        };
        config.real(self.own("shared_expert_intermediate_size")).or_else(counted)
    }
}
