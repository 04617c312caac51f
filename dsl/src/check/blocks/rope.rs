//! `rope` and its kinds of scaling.

use plimsoll_capacity::MAX_CONTEXT;

use super::attention::MAX_GROUPED_DIM;
use super::{Field, Fields, positive};
use crate::check::fields::all;
use crate::diagnostic::Kind;
use crate::model::*;
use crate::syntax::{Argument, Form};

pub(super) fn pairing(field: Field) -> Option<Pairing> {
    field.choice(&[("halves", Pairing::Halves), ("neighbours", Pairing::Neighbours)])
}

pub(super) fn rope(field: Field) -> Option<Rope> {
    let (_, mut call) = field.call(&["rope"])?;
    let theta = call.first("theta", |field| field.real(2.0..=1e12));
    let pairing = call.or("pairing", Pairing::Halves, pairing);
    let width = call.optional("width", |field| field.width(MAX_GROUPED_DIM));
    let pairs = call.optional("pairs", |field| field.count(0..=MAX_GROUPED_DIM / 2));
    let scaling = call.or("scaling", Scaling::None, scaling);
    call.finish()?;
    Some(Rope { theta: theta?, pairing: pairing?, width: width?, pairs: pairs?, scaling: scaling? })
}

/// `rope` for a head of `dim` values, without the arguments that change nothing there.
pub(super) fn fitted(field: Field, rope: Rope, dim: u32) -> Option<Rope> {
    let conflict = |title: String| field.report.fail(field.error(Kind::Conflict, title));
    let (width, pairs) = (rope.width.unwrap_or(dim), rope.width.unwrap_or(dim) / 2);
    match &rope.scaling {
        _ if width > dim => conflict(format!("rope cannot cover {width} of {dim} values")),
        _ if rope.pairs > Some(pairs) => conflict(format!("this rope has only {pairs} pairs")),
        Scaling::Long(it) if [it.short.len(), it.long.len()] != [pairs as usize; 2] => {
            conflict(format!("`short` and `long` must each have {pairs} numbers, one a pair"))
        }
        _ => Some(Rope {
            width: rope.width.filter(|&width| width < dim),
            pairs: rope.pairs.filter(|&turning| turning < pairs),
            ..rope
        }),
    }
}

fn scaling(field: Field) -> Option<Scaling> {
    let (name, mut call) = field.call(&["none", "linear", "llama3", "yarn", "longrope"])?;
    match name {
        "none" => call.finish().map(|()| Scaling::None),
        "linear" => {
            let factor = call.first("factor", factor);
            call.finish().and(factor).map(Scaling::Linear)
        }
        "llama3" => llama3(field, call).map(Scaling::Llama3),
        "yarn" => yarn(field, call).map(Scaling::Yarn),
        _ => long(call).map(Scaling::Long),
    }
}

fn factor(field: Field) -> Option<f64> {
    field.real(1.0..=1e6)
}

fn original(call: &mut Fields) -> Option<u64> {
    call.required("original", |field| field.tokens(MAX_CONTEXT.0)).map(|tokens| tokens.0)
}

fn llama3(field: Field, mut call: Fields) -> Option<Llama3> {
    let (factor, original) = (call.required("factor", factor), original(&mut call));
    let low = call.or("low_frequency", 1.0, positive);
    let high = call.or("high_frequency", 4.0, positive);
    call.finish()?;
    field.report.ensure(low? < high?, || {
        field.error(Kind::Conflict, "`low_frequency` must be below `high_frequency`")
    })?;
    Some(Llama3 {
        factor: factor?,
        low_frequency: low?,
        high_frequency: high?,
        original: original?,
    })
}

fn yarn(field: Field, mut call: Fields) -> Option<Yarn> {
    let (factor, original) = (call.required("factor", factor), original(&mut call));
    let fast = call.or("beta_fast", 32.0, positive);
    let slow = call.or("beta_slow", 1.0, positive);
    let truncate = call.or("truncate", true, Field::flag);
    let amplitude = call.optional("amplitude", positive);
    call.finish()?;
    field.report.ensure(slow? <= fast?, || {
        field.error(Kind::Conflict, "`beta_slow` cannot be above `beta_fast`")
    })?;
    Some(Yarn {
        factor: factor?,
        beta_fast: fast?,
        beta_slow: slow?,
        truncate: truncate?,
        amplitude: amplitude?.unwrap_or(Yarn::amplitude(factor?, 1.0)),
        original: original?,
    })
}

fn long(mut call: Fields) -> Option<LongRope> {
    let (original, amplitude) = (original(&mut call), call.or("amplitude", 1.0, positive));
    let [short, long] = ["short", "long"].map(|key| call.required(key, divisors));
    call.finish()?;
    Some(LongRope { short: short?, long: long?, amplitude: amplitude?, original: original? })
}

/// Unlike other lists, it may repeat a value.
fn divisors(field: Field) -> Option<Vec<f64>> {
    let most = MAX_GROUPED_DIM / 2;
    match &field.value.form {
        Form::List(items) if items.len() <= most as usize => {
            all(items.iter().map(|item| match item {
                Argument::Plain(value) => positive(Field { value, ..field }),
                Argument::Named(_) => field.must_be("a list of numbers without keys"),
            }))
        }
        _ => field.must_be(&format!("a list of at most {most} numbers")),
    }
}
