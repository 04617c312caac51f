//! Masks addresses, numbers and keys in prompts.
//!
//! Each pattern makes a pass of its own. In one alternation, a long failing candidate of one pattern
//! would be scanned again after each short match of another, which takes quadratic time.

use std::borrow::Cow;

use regex::{Regex, RegexBuilder};
use serde_json::{Map, Value};

use crate::LoadError;

/// The kinds, in the order in which they are masked: a key or an address may hold digits that
/// look like a phone number.
const KINDS: [(&str, &str, &[&str]); 3] = [
    (
        "api_key",
        "[api key]",
        &[
            r"-----BEGIN [A-Z ]{0,24}PRIVATE KEY-----[A-Za-z0-9+/=\s]*(-----END [A-Z ]{0,36}-----)?",
            r"\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+",
            r"\b(sk-|[srp]k_(live|test)_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|AIza)[\w-]{16,}",
            r"\b((hf|npm|gsk)_[A-Za-z0-9]{30,}|(AKIA|ASIA)[A-Z0-9]{16}\b)",
            r"\b[Bb]earer [\w.~+/-]{24,}=*",
        ],
    ),
    (
        "email",
        "[email]",
        &[r"(?u)[\p{Latin}0-9._%+-]+@[\p{Latin}0-9-]+(\.[\p{Latin}0-9-]+)*\.[A-Za-z]{2,}"],
    ),
    (
        "phone",
        "[phone]",
        &[
            r"\+[1-9]([ .()-]{0,2}\d){7,14}\b",
            r"(\b1[ .-])?(\(\d{3}\) ?|\b\d{3}[ .-])\d{3}[ .-]\d{4}\b",
            r"\b0\d{1,4}[ -](\d{3,4}[ -]\d{4}|\d{6,8})\b",
        ],
    ),
];

/// The patterns of these kinds in that order, each with its kind and its mask. `key` is the spec's.
pub(crate) fn patterns(
    key: &str,
    kinds: &[&str],
) -> Result<Vec<(Regex, &'static str, &'static str)>, LoadError> {
    if let Some(kind) = kinds.iter().find(|kind| KINDS.iter().all(|known| known.0 != **kind)) {
        return Err(LoadError::new(key, format!("`{kind}` is not a kind of identifier")));
    }
    let mut all = Vec::new();
    for (kind, mask, patterns) in KINDS.into_iter().filter(|known| kinds.contains(&known.0)) {
        for pattern in patterns {
            let regex = RegexBuilder::new(pattern).unicode(false).build();
            all.push((regex.map_err(|error| LoadError::new(key, error))?, kind, mask));
        }
    }
    Ok(all)
}

/// The patterns in force, with their masks.
#[derive(Default)]
pub(crate) struct Redactor(Vec<(Regex, &'static str)>);

impl Redactor {
    pub fn new(kinds: &[&str]) -> Result<Redactor, LoadError> {
        let passes = patterns("redact", kinds)?.into_iter().map(|(regex, _, mask)| (regex, mask));
        Ok(Redactor(passes.collect()))
    }

    pub fn apply<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let mut text = Cow::Borrowed(text);
        for (regex, mask) in &self.0 {
            if let Cow::Owned(masked) = regex.replace_all(&text, *mask) {
                text = masked.into();
            }
        }
        text
    }

    /// Masks every string, keys too.
    pub fn apply_to_json<'a>(&self, value: &'a Value) -> Cow<'a, Value> {
        let masked = |value| self.apply_to_json(value).into_owned();
        Cow::Owned(match value {
            _ if self.0.is_empty() => return Cow::Borrowed(value),
            Value::String(text) => self.apply(text).into(),
            Value::Array(items) => items.iter().map(masked).collect(),
            Value::Object(fields) => {
                let mut kept = Map::new();
                for (index, (key, value)) in fields.iter().enumerate() {
                    // Two keys with one mask must both keep their values.
                    let key = self.apply(key);
                    let taken = kept.contains_key(&*key);
                    kept.insert(
                        if taken { format!("{key} {index}") } else { key.into() },
                        masked(value),
                    );
                }
                kept.into()
            }
            other => other.clone(),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn everything() -> Redactor {
        Redactor::new(&["email", "phone", "api_key"]).unwrap()
    }

    #[test]
    fn each_kind_is_masked_whole() {
        let redactor = everything();
        let filler = "a1B2".repeat(9);
        for (secret, mask) in [
            ("zoë.o+tag@mail.example.co.uk".into(), "[email]"),
            ("415-555-0100@example.com".into(), "[email]"),
            ("+44 20 7946 0958".into(), "[phone]"),
            ("+1 (415) 555-0100".into(), "[phone]"),
            ("(415) 555-0100".into(), "[phone]"),
            ("1-415-555-0100".into(), "[phone]"),
            ("020 7946 0958".into(), "[phone]"),
            (format!("sk-proj-{filler}"), "[api key]"),
            (format!("ghp_{filler}"), "[api key]"),
            (format!("AKIA{}", "X7".repeat(8)), "[api key]"),
            (format!("Bearer {filler}=="), "[api key]"),
            (format!("eyJ{filler}.{filler}.{filler}"), "[api key]"),
            (
                format!("-----BEGIN {0}-----\n{filler}\n-----END {0}-----", "PRIVATE KEY"),
                "[api key]",
            ),
        ] {
            assert_eq!(redactor.apply(&format!("见{secret}, ok")), format!("见{mask}, ok"));
        }
    }

    #[test]
    fn ordinary_text_and_kinds_not_asked_for_are_left_alone() {
        let text = "On 2026-10-26 at 12:30, 1,048,576 tokens cost 1234567.89; v1.2.3, 10.0.0.255, \
                    pkg@1.2.3, a risk-free-and-fairly-long-word, @name, 3+4, 01-02-2024.";
        assert_eq!(everything().apply(text), text);
        assert_eq!(Redactor::new(&["phone"]).unwrap().apply("a@b.example"), "a@b.example");
        assert!(Redactor::new(&["name"]).is_err());
    }

    #[test]
    fn keys_with_one_mask_keep_both_values() {
        let value = json!({"a@x.example": 1, "b@x.example": ["c@x.example"]});
        let masked = json!({"[email]": 1, "[email] 1": ["[email]"]});
        assert_eq!(*everything().apply_to_json(&value), masked);
    }
}
