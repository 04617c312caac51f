//! `ffn`.

use super::{Field, Fields, agree, positive};
use crate::model::*;

const MAX_WIDTH: u32 = 1 << 18;
const MAX_EXPERTS: u32 = 4_096;
const MAX_GROUPS: u32 = 32;

pub(in crate::check) fn ffn(field: Field) -> Option<Ffn> {
    let (activation, mut call) = match field.call(&["swiglu", "geglu", "experts"])? {
        ("swiglu", call) => (Activation::Silu, call),
        ("geglu", call) => (Activation::Gelu, call),
        (_, call) => return experts(field, call).map(Ffn::Experts),
    };
    let width = call.first("width", |field| field.width(MAX_WIDTH));
    call.finish().and(width).map(|width| Ffn::Gated { activation, width })
}

fn activation(field: Field) -> Option<Activation> {
    let (name, mut call) = field.call(&["swiglu", "geglu", "clamped"])?;
    let activation = match name {
        "swiglu" => Some(Activation::Silu),
        "geglu" => Some(Activation::Gelu),
        _ => call.first("limit", positive).map(|limit| Activation::Clamped(limit as f32)),
    };
    call.finish().and(activation)
}

fn experts(field: Field, mut call: Fields) -> Option<Experts> {
    let count = call.required("count", |field| field.count(1..=MAX_EXPERTS));
    let active = call.required("active", |field| field.count(1..=MAX_EXPERTS));
    let width = call.required("width", |field| field.width(MAX_WIDTH));
    let routing = call.required("routing", |field| field.choice(Routing::WORDS));
    let activation = call.or("activation", Activation::Silu, activation);
    let [groups, kept_groups] =
        ["groups", "kept_groups"].map(|key| call.or(key, 1, |field| field.count(1..=MAX_GROUPS)));
    let scale = call.or("scale", 1.0, positive);
    let shared_width = call.optional("shared_width", |field| field.width(MAX_WIDTH));
    let [bias, normalise, shared_gate, own_norms] =
        ["bias", "normalise", "shared_gate", "own_norms"]
            .map(|key| call.or(key, false, Field::flag));
    let finished = call.finish();

    let (at, count, active, groups, kept) =
        ((field, &call), count?, active?, groups?, kept_groups?);
    let size = count / groups;
    let uneven = format!("{count} experts are not {groups} equal groups of two or more");
    agree(at, "groups", groups == 1 || size >= 2 && size * groups == count, uneven)?;
    agree(at, "kept_groups", kept <= groups, format!("there are not {kept} groups to keep"))?;
    let few = format!("a token cannot use {active} of {} experts", kept * size);
    agree(at, "active", active <= kept * size, few)?;
    let ranks_groups = routing? == Routing::BiasedSigmoid;
    agree(at, "groups", groups == 1 || ranks_groups, "`groups` needs `biased_sigmoid`")?;
    let alone = "`shared_gate` needs `shared_width`";
    agree(at, "shared_gate", shared_width?.is_some() || !shared_gate?, alone)?;
    finished.and(Some(Experts {
        count,
        active,
        width: width?,
        activation: activation?,
        bias: bias?,
        routing: routing?,
        groups,
        kept_groups: kept,
        normalise: normalise?,
        scale: scale?,
        shared_width: shared_width?,
        shared_gate: shared_gate?,
        own_norms: own_norms?,
    }))
}
