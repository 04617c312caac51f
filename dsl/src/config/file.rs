//! Typed access to a `config.json`. A null is the same as an absent key, as in transformers.

use plimsoll_capacity::Tokens;
use serde_json::Value;

use super::ConfigError;
use super::said::{Said, Source, Term};
use crate::diagnostic::clipped;
use crate::source::unicode;

/// The largest `config.json`. Lists of unquantised modules make some tens of kilobytes.
pub const MAX_CONFIG_BYTES: usize = 8 << 20;

/// Its methods take a setting's spellings, separated by spaces. A dot leads into an object, and
/// `rope.KEY` stands for both of transformers' places.
pub(crate) struct Config(Value);

impl Config {
    pub fn parse(bytes: &[u8]) -> Result<Config, ConfigError> {
        if bytes.len() > MAX_CONFIG_BYTES {
            let most = MAX_CONFIG_BYTES >> 20;
            return Err(ConfigError::Unreadable(format!("it is over {most} MiB")));
        }
        let text = unicode(bytes).map_err(ConfigError::Unreadable)?;
        match serde_json::from_str(text.trim_start_matches('\u{feff}')) {
            Ok(object @ Value::Object(_)) => Ok(Config(object)),
            Ok(_) => Err(ConfigError::Unreadable("it is not a JSON object".into())),
            Err(error) => Err(ConfigError::Unreadable(format!("it is not JSON: {error}"))),
        }
    }

    fn get(&self, key: &str) -> Option<&Value> {
        key.split('.').try_fold(&self.0, Value::get).filter(|value| !value.is_null())
    }

    /// Whether the key is there, as `null`. To most settings that is the same as its absence.
    pub fn is_null(&self, key: &str) -> bool {
        self.0.get(key).is_some_and(Value::is_null)
    }

    /// Every spelling that is present must convert, and to one value. `kind` says what converts.
    pub fn read<V: Term>(
        &self,
        keys: &str,
        kind: &str,
        convert: impl Fn(&Value) -> Option<V>,
    ) -> Said<V> {
        let keys = spellings(keys);
        let mut found = keys.iter().filter_map(|key| {
            let value = self.get(key)?;
            let source = Source::Key { key: key.clone(), written: clipped(&value.to_string()) };
            Some(match convert(value) {
                Some(value) => Ok((value, source)),
                None => Err(source.must_be(kind)),
            })
        });
        let agreed = found.next().map(|first| {
            found.try_fold(first?, |first, other| match other? {
                (value, source) if !value.is_same(&first.0) => {
                    Err(format!("config.json has {}, but also {source}", first.1))
                }
                _ => Ok(first),
            })
        });
        Said::new(keys, agreed.transpose())
    }

    pub fn count(&self, keys: &str) -> Said<u32> {
        self.read(keys, "a whole number below 2^32", count)
    }

    pub fn tokens(&self, keys: &str) -> Said<Tokens> {
        self.count(keys).map(|count| Tokens(count.into()))
    }

    pub fn real(&self, keys: &str) -> Said<f64> {
        self.read(keys, "a number", Value::as_f64)
    }

    pub fn flag(&self, keys: &str) -> Said<bool> {
        self.read(keys, "true or false", Value::as_bool)
    }

    pub fn text(&self, keys: &str) -> Said<String> {
        self.read(keys, "a string", |value| value.as_str().map(String::from))
    }

    /// The value that goes with the one of `words` that is there.
    pub fn word<V: Term>(&self, keys: &str, words: &[(&str, V)]) -> Said<V> {
        let known: Vec<_> = words.iter().map(|(word, _)| format!("{word:?}")).collect();
        self.read(keys, &known.join(" or "), |value| {
            words.iter().find(|(word, _)| value == word).map(|(_, meaning)| meaning.clone())
        })
    }

    /// One layer's word, from a list with one for each of `layers`.
    pub fn of_layer(&self, key: &str, layer: usize, layers: usize) -> Said<String> {
        let word = self.read(key, &format!("a list of {layers} words, one a layer"), |value| {
            let words = value.as_array().filter(|words| words.len() == layers)?;
            words[layer].as_str().map(String::from)
        });
        word.at(layer)
    }

    /// A line for each of `keys` that is there and is none of `allowed`.
    pub fn refusals(&self, keys: &str, allowed: &[Value]) -> Vec<String> {
        let kind = allowed.first().map_or("absent".into(), Value::to_string);
        let is_allowed = |found: &Value| {
            allowed.iter().any(|value| match value.as_f64().zip(found.as_f64()) {
                Some((value, found)) => value.is_same(&found),
                None => value == found,
            })
        };
        let refusal = |key: &String| {
            self.read(key, &kind, |value| is_allowed(value).then_some(true)).stated().err()
        };
        spellings(keys).iter().filter_map(refusal).collect()
    }
}

fn spellings(keys: &str) -> Vec<String> {
    let spell = |key: &str| match key.strip_prefix("rope.") {
        Some(key) => vec![format!("rope_scaling.{key}"), format!("rope_parameters.{key}")],
        None => vec![key.into()],
    };
    keys.split_whitespace().flat_map(spell).collect()
}

pub(super) fn count(value: &Value) -> Option<u32> {
    let number = value.as_f64()?;
    (number.fract() == 0.0 && (0.0..=u32::MAX.into()).contains(&number)).then_some(number as u32)
}
