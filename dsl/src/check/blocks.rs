//! The calls that a layer is composed from.
//!
//! The limits are far above any published model, and keep every product of dimensions in 64 bits.

use std::ops::RangeInclusive;

use plimsoll_capacity::MAX_CONTEXT;

use super::fields::Fields;
use super::value::Field;
use crate::diagnostic::{Diagnostic, Kind};
use crate::model::*;

pub(super) const EPSILON: RangeInclusive<f64> = 1e-30..=1.0;
const POSITIVE: RangeInclusive<f64> = 1e-6..=1e6;
const MAX_HEADS: u32 = 1_024;
const MAX_HEAD_DIM: u32 = 256;
const MAX_RANK: u32 = 8_192;
const MAX_WIDTH: u32 = 1 << 18;
const MAX_EXPERTS: u32 = 4_096;
const MAX_TOP_K: u32 = 1 << 16;

pub(super) fn attention(field: Field) -> Option<Attention> {
    match field.call(&["gqa", "latent"])? {
        ("gqa", call) => grouped(field, call).map(Attention::Grouped),
        (_, call) => latent(field, call).map(Attention::Latent),
    }
}

fn grouped(field: Field, mut call: Fields) -> Option<Grouped> {
    let heads = call.required("heads", |field| field.count(1..=MAX_HEADS));
    let kv_heads = call.required("kv_heads", |field| field.count(1..=MAX_HEADS));
    let head_dim = call.required("head_dim", |field| field.width(MAX_HEAD_DIM));
    let rope = call.required("rope", rope);
    let qkv_bias = call.or("qkv_bias", false, Field::flag);
    let output_bias = call.or("output_bias", false, Field::flag);
    let qk_norm = call.or("qk_norm", false, Field::flag);
    let sliding_window = call.optional("sliding_window", |field| field.tokens(MAX_CONTEXT.0));
    let finished = call.finish();
    let (heads, kv_heads) = (heads?, kv_heads?);
    field.report.ensure(heads.is_multiple_of(kv_heads), || {
        let title = format!("{heads} heads cannot share {kv_heads} KV heads evenly");
        Diagnostic::new(Kind::Conflict, call.place("kv_heads"), title)
    })?;
    finished.and(Some(Grouped {
        heads,
        kv_heads,
        head_dim: head_dim?,
        rope: rope?,
        qkv_bias: qkv_bias?,
        output_bias: output_bias?,
        qk_norm: qk_norm?,
        sliding_window: sliding_window?.map(|rows| rows.0),
    }))
}

/// The result reads every key; the layer's `keys` replaces that.
fn latent(field: Field, mut call: Fields) -> Option<Latent> {
    let heads = call.required("heads", |field| field.count(1..=MAX_HEADS));
    let q_rank = call.required("q_rank", |field| field.width(MAX_RANK));
    let kv_rank = call.required("kv_rank", |field| field.width(MAX_RANK));
    let nope_dim = call.required("nope_dim", |field| field.width(MAX_HEAD_DIM));
    let rope_dim = call.required("rope_dim", |field| field.width(MAX_HEAD_DIM));
    let value_dim = call.required("value_dim", |field| field.width(MAX_HEAD_DIM));
    let rope = call.required("rope", rope);
    let norm_eps = call.or("eps", 1e-6, |field| field.real(EPSILON));
    call.finish()?;
    field.report.ensure(!matches!(rope?.scaling, Scaling::Yarn { .. }), || {
        Diagnostic::new(Kind::Conflict, call.place("rope"), "latent attention cannot use `yarn`")
    })?;
    Some(Latent {
        heads: heads?,
        q_rank: q_rank?,
        kv_rank: kv_rank?,
        nope_dim: nope_dim?,
        rope_dim: rope_dim?,
        value_dim: value_dim?,
        rope: rope?,
        norm_eps: norm_eps?,
        keys: Keys::All,
    })
}

pub(super) fn keys(field: Field) -> Option<Keys> {
    let mut call = match field.call(&["all", "indexer", "shared"])? {
        ("all", call) => return call.finish().map(|()| Keys::All),
        ("shared", call) => return call.finish().map(|()| Keys::Shared),
        (_, call) => call,
    };
    let heads = call.required("heads", |field| field.count(1..=MAX_HEADS));
    let head_dim = call.required("head_dim", |field| field.width(MAX_HEAD_DIM));
    let top_k = call.required("top_k", |field| field.count(1..=MAX_TOP_K));
    let pairing = call.or("pairing", Pairing::Halves, pairing);
    let norm_eps = call.or("eps", 1e-6, |field| field.real(EPSILON));
    call.finish()?;
    Some(Keys::Indexed(Indexer {
        heads: heads?,
        head_dim: head_dim?,
        top_k: top_k?,
        pairing: pairing?,
        norm_eps: norm_eps?,
    }))
}

fn pairing(field: Field) -> Option<Pairing> {
    field.choice(&[("halves", Pairing::Halves), ("neighbours", Pairing::Neighbours)])
}

fn rope(field: Field) -> Option<Rope> {
    let (_, mut call) = field.call(&["rope"])?;
    let theta = call.first("theta", |field| field.real(2.0..=1e12));
    let pairing = call.or("pairing", Pairing::Halves, pairing);
    let scaling = call.or("scaling", Scaling::None, scaling);
    call.finish()?;
    Some(Rope { theta: theta?, pairing: pairing?, scaling: scaling? })
}

fn scaling(field: Field) -> Option<Scaling> {
    let (name, mut call) = field.call(&["none", "llama3", "yarn"])?;
    if name == "none" {
        return call.finish().map(|()| Scaling::None);
    }
    let factor = call.required("factor", |field| field.real(1.0..=1e6));
    let original = call.required("original", |field| field.tokens(MAX_CONTEXT.0));
    let positive = |field: Field| field.real(POSITIVE);
    let ordered = |low: f64, high: f64, title| {
        field.report.ensure(low < high, || field.error(Kind::Conflict, title)).map(|()| (low, high))
    };
    if name == "llama3" {
        let low = call.or("low_frequency", 1.0, positive);
        let high = call.or("high_frequency", 4.0, positive);
        call.finish()?;
        let (low_frequency, high_frequency) =
            ordered(low?, high?, "`low_frequency` must be below `high_frequency`")?;
        let (factor, original) = (factor?, original?.0);
        return Some(Scaling::Llama3 { factor, low_frequency, high_frequency, original });
    }
    let fast = call.or("beta_fast", 32.0, positive);
    let slow = call.or("beta_slow", 1.0, positive);
    let amplitude = call.optional("amplitude", positive);
    call.finish()?;
    let (beta_slow, beta_fast) = ordered(slow?, fast?, "`beta_slow` must be below `beta_fast`")?;
    let (factor, original) = (factor?, original?.0);
    let amplitude = amplitude?.unwrap_or(yarn_amplitude(factor));
    Some(Scaling::Yarn { factor, beta_fast, beta_slow, amplitude, original })
}

pub(super) fn ffn(field: Field) -> Option<Ffn> {
    let gated = Activation::BLOCKS.iter().map(|(name, _)| *name);
    let (name, mut call) = field.call(&gated.chain(["experts"]).collect::<Vec<_>>())?;
    if let Some(&(_, activation)) = Activation::BLOCKS.iter().find(|block| block.0 == name) {
        let width = call.first("width", |field| field.width(MAX_WIDTH));
        return call.finish().and(width).map(|width| Ffn::Gated { activation, width });
    }
    let count = call.required("count", |field| field.count(1..=MAX_EXPERTS));
    let active = call.required("active", |field| field.count(1..=MAX_EXPERTS));
    let width = call.required("width", |field| field.width(MAX_WIDTH));
    let routing = call.required("routing", |field| {
        field.choice(&[("softmax", Routing::Softmax), ("biased_sigmoid", Routing::BiasedSigmoid)])
    });
    let normalise = call.or("normalise", false, Field::flag);
    let scale = call.or("scale", 1.0, |field| field.real(POSITIVE));
    let shared_width = call.optional("shared_width", |field| field.width(MAX_WIDTH));
    let finished = call.finish();
    let (count, active) = (count?, active?);
    field.report.ensure(active <= count, || {
        let title = format!("a token cannot use {active} of {count} experts");
        Diagnostic::new(Kind::Conflict, call.place("active"), title)
    })?;
    finished.and(Some(Ffn::Experts(Experts {
        count,
        active,
        width: width?,
        routing: routing?,
        normalise: normalise?,
        scale: scale?,
        shared_width: shared_width?,
    })))
}
