//! Writes calls as a model would, for a prompt whose template cannot.

use serde_json::{Value, json};

use super::{Body, CallFormat, Pairs, Pattern};
use crate::seal::{self, Controls};

/// What it writes has the format's own markers sealed, and every name and value escaped.
pub(crate) struct Writer<'a> {
    pub format: &'a CallFormat,
    pub controls: &'a Controls,
}

impl Writer<'_> {
    /// Each call is a name and its arguments. `json` writes a body that is JSON.
    pub fn calls(&self, calls: &[(&str, &Value)], json: fn(&Value) -> String) -> String {
        let format = self.format;
        let mut text = self.markup(format.trigger) + &self.markup(format.first);
        for (number, (name, arguments)) in calls.iter().enumerate() {
            if number > 0 {
                text += &self.markup(format.next.unwrap_or_default());
            }
            text += &self.filled(format.heads[0], name, number);
            text += &match &format.body {
                Body::Object { key } => escaped(json(&json!({"name": name, *key: arguments}))),
                Body::Json => escaped(json(arguments)),
                Body::Pairs(pairs) => self.pairs(pairs, arguments),
                Body::Relaxed { quote } => self.relaxed(quote, arguments),
            };
            text += &self.markup(format.tail);
        }
        text + &self.markup(format.last)
    }

    pub fn markup(&self, pattern: &str) -> String {
        self.filled(pattern, "", 0)
    }

    fn filled(&self, pattern: &str, word: &str, number: usize) -> String {
        let sealed = Pattern::new(pattern).with_texts(|text| self.controls.sealed(text, |_| true));
        sealed.filled(&seal::escape(word), number)
    }

    fn pairs(&self, pairs: &Pairs, arguments: &Value) -> String {
        let Pairs { pad, .. } = pairs;
        let end = self.markup(pairs.end) + &self.markup(pairs.after);
        let pair = |(key, value): (&String, &Value)| {
            let (head, value) = match value {
                Value::String(text) => (pairs.text_head, seal::escape(text).into()),
                other => (None, escaped(spaced(other))),
            };
            format!("{}{pad}{value}{pad}{end}", self.filled(head.unwrap_or(pairs.head), key, 0))
        };
        let all: String = arguments.as_object().into_iter().flatten().map(pair).collect();
        all + &self.markup(pairs.close)
    }

    pub fn relaxed(&self, quote: &str, value: &Value) -> String {
        match value {
            Value::String(text) => format!("{0}{1}{0}", self.markup(quote), seal::escape(text)),
            Value::Array(items) => {
                let items: Vec<_> = items.iter().map(|item| self.relaxed(quote, item)).collect();
                format!("[{}]", items.join(","))
            }
            Value::Object(fields) => {
                let mut fields: Vec<_> = fields.iter().collect();
                fields.sort_by_key(|(key, _)| key.to_lowercase());
                let field = |(key, value): (&String, _)| {
                    format!("{}:{}", self.relaxed_key(quote, key), self.relaxed(quote, value))
                };
                format!("{{{}}}", fields.into_iter().map(field).collect::<Vec<_>>().join(","))
            }
            other => other.to_string(),
        }
    }

    /// Bare, unless it could then be misread.
    pub fn relaxed_key(&self, quote: &str, key: &str) -> String {
        let is_plain = |next: char| next.is_alphanumeric() || "_-.$@".contains(next);
        if !key.is_empty() && key.chars().all(is_plain) {
            key.into()
        } else {
            self.relaxed(quote, &key.into())
        }
    }
}

fn escaped(text: String) -> String {
    seal::escape(&text).into()
}

/// JSON as templates and models write it, with a space after each comma and colon.
pub(crate) fn spaced(value: &Value) -> String {
    match value {
        Value::Array(items) => {
            format!("[{}]", items.iter().map(spaced).collect::<Vec<_>>().join(", "))
        }
        Value::Object(fields) => {
            let field = |(key, value): (&String, _)| format!("{}: {}", json!(key), spaced(value));
            format!("{{{}}}", fields.iter().map(field).collect::<Vec<_>>().join(", "))
        }
        other => other.to_string(),
    }
}
