//! Feed-forward blocks.

use serde::{Deserialize, Serialize};

use super::Activation;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Ffn {
    /// `down(activation(gate, up))`.
    Gated {
        activation: Activation,
        width: u32,
    },
    Experts(Experts),
}

/// `count` gated experts of `width`, of which each token uses `active`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Experts {
    pub count: u32,
    pub active: u32,
    pub width: u32,
    pub activation: Activation,
    /// Whether the router and the routed experts' projections have biases.
    pub bias: bool,
    pub routing: Routing,
    /// The experts are this many equal runs, and a token chooses only within its `kept_groups` best.
    pub groups: u32,
    pub kept_groups: u32,
    /// Whether the chosen experts' scores are divided by their sum.
    pub normalise: bool,
    /// Multiplies the chosen experts' scores last.
    pub scale: f64,
    /// The width of the expert that every token uses.
    pub shared_width: Option<u32>,
    /// Whether that one's result is multiplied by the sigmoid of a projection to one number.
    pub shared_gate: bool,
    /// Whether the routed experts have their own norm of the input, and they and the shared one each
    /// a norm of their result.
    pub own_norms: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Routing {
    Softmax,
    /// Sigmoid scores; a stored bias is added for the choice, but not for the weights.
    BiasedSigmoid,
    /// A softmax whose router has its own norm, of the residual stream, over the root of its width. A
    /// stored scale for each expert multiplies the weights.
    ScaledSoftmax,
}

impl Routing {
    /// Each in order, with the word for it in a spec.
    pub const WORDS: &[(&str, Routing)] = &[
        ("softmax", Routing::Softmax),
        ("biased_sigmoid", Routing::BiasedSigmoid),
        ("scaled_softmax", Routing::ScaledSoftmax),
    ];
}
