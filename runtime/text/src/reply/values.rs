//! Turns values that a model writes without JSON's quotes and escapes into JSON.

use serde_json::Value;
use serde_json::value::RawValue;

use crate::branches::{ARRAY, BOOLEAN, Kinds, NULL, NUMBER, OBJECT, Reading, STRING};

/// How a template writes these when it leaves that to Python.
const PYTHON: [(&str, &str); 3] = [("True", "true"), ("False", "false"), ("None", "null")];

pub(super) fn is_json(text: &str) -> bool {
    json_in(text).is_some()
}

/// `text` without the white space around it, if it is JSON.
fn json_in(text: &str) -> Option<&str> {
    serde_json::from_str::<&RawValue>(text).ok().map(RawValue::get)
}

/// What JSON that starts so would be.
pub(super) fn kind_by_start(text: &str) -> Kinds {
    match text.trim_start().as_bytes().first() {
        Some(b'{') => OBJECT,
        Some(b'[') => ARRAY,
        Some(b'n') => NULL,
        Some(b't' | b'f') => BOOLEAN,
        Some(b'-' | b'0'..=b'9') => NUMBER,
        _ => STRING,
    }
}

/// A value that should be no string. It is one only if it is nothing else.
pub(super) fn literal(text: &str) -> String {
    let python = || PYTHON.iter().find(|(word, _)| *word == text.trim()).map(|(_, json)| *json);
    json_in(text).or_else(python).map_or_else(|| quoted(text), str::to_owned)
}

/// `42` is a string only where the schema lists that string, or allows a string and no number.
pub(super) fn typed(text: &str, reading: &Reading) -> String {
    if reading.kinds & STRING == 0 {
        return literal(text);
    }
    let is_other = kind_by_start(text) & reading.kinds & !STRING != 0
        && !reading.texts.iter().any(|listed| listed == text);
    json_in(text).filter(|_| is_other).map_or_else(|| quoted(text), str::to_owned)
}

pub(super) fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

/// As it stands inside a JSON string.
pub(super) fn escaped(text: &str) -> String {
    let quoted = quoted(text);
    quoted[1..quoted.len() - 1].to_owned()
}

/// Passes on as much of a string as cannot belong to its `end`, or to a `pad` before that. True
/// when it has ended, and has had its closing quote.
pub(super) fn release(held: &mut String, pad: &str, end: &str, out: &mut String) -> bool {
    if let Some(text) = held.strip_suffix(end) {
        out.extend([&*escaped(text.strip_suffix(pad).unwrap_or(text)), "\""]);
        held.clear();
        return true;
    }
    let may_end = |rest: &str| end.starts_with(rest.strip_prefix(pad).unwrap_or(rest));
    let kept = held.char_indices().map(|(at, _)| at).find(|&at| may_end(&held[at..]));
    out.push_str(&escaped(held.drain(..kept.unwrap_or(held.len())).as_str()));
    false
}
