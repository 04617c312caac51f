//! A model's `matrices`.

use plimsoll_ir::{Element, Scales, Stored};

use super::fields::all;
use super::value::Field;
use crate::quantisation::Quantisation;
use crate::syntax::{Argument, Form};

const MAX_GROUP: u32 = 1 << 16;

/// A release may name several modules of each layer, one by one.
const MAX_PATTERNS: usize = 2_048;

pub(super) fn matrices(field: Field) -> Option<Quantisation> {
    let (name, mut call) = field.call(&["float", "fp8", "int4", "awq", "mxfp4"])?;
    let stored = match name {
        "float" => return call.finish().map(|()| Quantisation::default()),
        "fp8" => call.or("scale", Stored::BLOCK_FP8, |field| {
            let [row, tensor] = [1, Scales::WHOLE].map(|rows| Stored::fp8([rows, Scales::WHOLE]));
            field.choice(&[("block", Stored::BLOCK_FP8), ("row", row), ("tensor", tensor)])
        }),
        "int4" => {
            let group = call.first("group", group);
            let scales = call.or("scales", Element::F32, |field| {
                field.choice(&[("bf16", Element::Bf16), ("f32", Element::F32)])
            });
            group.zip(scales).map(|(group, scales)| Stored::int4(group, scales))
        }
        "awq" => call.first("group", group).map(Stored::awq),
        _ => Some(Stored::MXFP4),
    };
    let [except, also] = ["except", "also"].map(|key| call.or(key, Vec::new(), patterns));
    call.finish()?;
    Some(Quantisation { stored: Some(stored?), except: except?, also: also? })
}

fn group(field: Field) -> Option<u64> {
    if field.is_word("row") { Some(Scales::WHOLE) } else { field.width(MAX_GROUP).map(u64::from) }
}

fn patterns(field: Field) -> Option<Vec<String>> {
    let Form::List(items) = &field.value.form else {
        return field.must_be("a list between `[` and `]`");
    };
    if items.len() > MAX_PATTERNS {
        return field.must_be("a list of at most 2,048 patterns");
    }
    all(items.iter().map(|item| match item {
        Argument::Plain(value) => Field { value, ..field }.text().map(String::from),
        Argument::Named(_) => field.must_be("a list of values without keys"),
    }))
}
