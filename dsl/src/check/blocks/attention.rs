//! `attention` and `keys`.

use plimsoll_capacity::MAX_CONTEXT;

use super::rope::{fitted, pairing, rope};
use super::{EPSILON, Field, Fields, agree, positive};
use crate::model::*;

const MAX_HEADS: u32 = 1_024;
const MAX_HEAD_DIM: u32 = 256;
pub(super) const MAX_GROUPED_DIM: u32 = 512;
const MAX_RANK: u32 = 8_192;
const MAX_TOP_K: u32 = 1 << 16;
const MAX_TAPS: u32 = 8;

pub(in crate::check) fn attention(field: Field) -> Option<Attention> {
    match field.call(&["gqa", "latent", "delta_net"])? {
        ("gqa", call) => grouped(field, call).map(Attention::Grouped),
        ("latent", call) => latent(field, call).map(Attention::Latent),
        (_, call) => delta_net(field, call).map(Attention::DeltaNet),
    }
}

fn grouped(field: Field, mut call: Fields) -> Option<Grouped> {
    let heads = call.required("heads", |field| field.count(1..=MAX_HEADS));
    let kv_heads = call.required("kv_heads", |field| field.count(1..=MAX_HEADS));
    let head_dim = call.required("head_dim", |field| field.width(MAX_GROUPED_DIM));
    let rope = call.required("rope", |field| fitted(field, rope(field)?, head_dim?));
    let [qkv_bias, output_bias, qk_norm, value_norm, keys_as_values, sinks, gated] =
        ["qkv_bias", "output_bias", "qk_norm", "value_norm", "keys_as_values", "sinks", "gated"]
            .map(|key| call.or(key, false, Field::flag));
    let sliding_window = call.optional("sliding_window", |field| field.tokens(MAX_CONTEXT.0));
    let [score_scale, score_cap] =
        ["score_scale", "score_cap"].map(|key| call.optional(key, positive));
    let finished = call.finish();
    let (heads, kv_heads) = (heads?, kv_heads?);
    let uneven = format!("{heads} heads cannot share {kv_heads} KV heads evenly");
    agree((field, &call), "kv_heads", heads.is_multiple_of(kv_heads), uneven)?;
    agree((field, &call), "value_norm", qk_norm? || !value_norm?, "`value_norm` needs `qk_norm`")?;
    finished.and(Some(Grouped {
        heads,
        kv_heads,
        head_dim: head_dim?,
        rope: rope?,
        qkv_bias: qkv_bias?,
        output_bias: output_bias?,
        qk_norm: qk_norm?,
        value_norm: value_norm?,
        keys_as_values: keys_as_values?,
        sliding_window: sliding_window?.map(|rows| rows.0),
        score_scale: score_scale?,
        score_cap: score_cap?,
        sinks: sinks?,
        gated: gated?,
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
    let rope = call.required("rope", |field| fitted(field, rope(field)?, rope_dim?));
    let score_scale = call.optional("score_scale", positive);
    let norm_eps = call.or("eps", 1e-6, |field| field.real(EPSILON));
    call.finish()?;
    let rope = rope?;
    agree((field, &call), "rope", rope.width.is_none(), "this rope's `width` is `rope_dim`")?;
    Some(Latent {
        heads: heads?,
        q_rank: q_rank?,
        kv_rank: kv_rank?,
        nope_dim: nope_dim?,
        rope_dim: rope_dim?,
        value_dim: value_dim?,
        rope,
        score_scale: score_scale?,
        norm_eps: norm_eps?,
        keys: Keys::All,
    })
}

fn delta_net(field: Field, mut call: Fields) -> Option<DeltaNet> {
    let [key_heads, value_heads] = ["key_heads", "value_heads"]
        .map(|key| call.required(key, |field| field.count(1..=MAX_HEADS)));
    let [key_dim, value_dim] =
        ["key_dim", "value_dim"].map(|key| call.required(key, |field| field.width(MAX_HEAD_DIM)));
    let taps = call.required("taps", |field| field.count(2..=MAX_TAPS));
    call.finish()?;
    let (key_heads, value_heads) = (key_heads?, value_heads?);
    let uneven = format!("{value_heads} value heads cannot share {key_heads} key heads evenly");
    agree((field, &call), "key_heads", value_heads.is_multiple_of(key_heads), uneven)?;
    Some(DeltaNet { key_heads, value_heads, key_dim: key_dim?, value_dim: value_dim?, taps: taps? })
}

pub(in crate::check) fn keys(field: Field) -> Option<Keys> {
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
