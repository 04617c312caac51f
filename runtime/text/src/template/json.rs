//! transformers' `tojson`, which is Python's `json.dumps`: spaced, in key order as given, and with
//! nothing escaped for HTML.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

const MAX_INDENT: usize = 16;
const MAX_DEPTH: usize = 128;

struct Style {
    ascii: bool,
    sorted: bool,
    indent: Option<usize>,
    after_item: String,
    after_key: String,
}

pub(super) fn filter(value: &Value, ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let (after_item, after_key) = match options.get::<Option<Vec<String>>>("separators")?.as_deref()
    {
        Some([item, key]) => (item.clone(), key.clone()),
        Some(_) => return Err(invalid("separators must be a pair")),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    if indent > Some(MAX_INDENT) {
        return Err(invalid("the indent is too large"));
    }
    let ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ascii).unwrap_or(false);
    let sorted = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;
    let mut out = String::new();
    Style { ascii, sorted, indent, after_item, after_key }.value(value, 0, &mut out)?;
    Ok(out)
}

fn invalid(why: &str) -> Error {
    Error::new(ErrorKind::InvalidOperation, format!("tojson: {why}"))
}

impl Style {
    fn value(&self, value: &Value, depth: usize, out: &mut String) -> Result<(), Error> {
        match value.kind() {
            _ if depth > MAX_DEPTH => return Err(invalid("the value is nested too deeply")),
            ValueKind::None => out.push_str("null"),
            ValueKind::Bool => write!(out, "{}", value.is_true())?,
            ValueKind::Number if value.is_integer() => write!(out, "{value}")?,
            ValueKind::Number => out.push_str(&float(f64::try_from(value.clone())?)),
            ValueKind::String => self.string(value.as_str().unwrap_or_default(), out)?,
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => {
                self.list(value, depth, out)?
            }
            other => return Err(invalid(&format!("{other} is not JSON"))),
        }
        Ok(())
    }

    fn list(&self, list: &Value, depth: usize, out: &mut String) -> Result<(), Error> {
        let is_map = list.kind() == ValueKind::Map;
        let mut items: Vec<Value> = list.try_iter()?.collect();
        if is_map && self.sorted {
            items.sort();
        }
        out.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                out.push_str(&self.after_item);
            }
            self.new_line(depth + 1, out);
            if is_map {
                self.string(&item.to_string(), out)?;
                out.push_str(&self.after_key);
                self.value(&list.get_item(item)?, depth + 1, out)?;
            } else {
                self.value(item, depth + 1, out)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth, out);
        }
        out.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&self, depth: usize, out: &mut String) {
        if let Some(indent) = self.indent {
            out.push('\n');
            out.extend(std::iter::repeat_n(' ', indent * depth));
        }
    }

    fn string(&self, text: &str, out: &mut String) -> std::fmt::Result {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.ascii {
            return out.write_str(&quoted);
        }
        crate::seal::unescape(&quoted).encode_utf16().try_for_each(|unit| match unit {
            0..0x7f => out.write_char(char::from(unit as u8)),
            _ => write!(out, "\\u{unit:04x}"),
        })
    }
}

/// Python and Rust change to exponents at the same sizes, but Python gives one a sign and two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    let Some((digits, exponent)) = text.split_once('e') else { return text };
    match exponent.strip_prefix('-') {
        Some(exponent) => format!("{digits}e-{exponent:0>2}"),
        None => format!("{digits}e+{exponent:0>2}"),
    }
}
