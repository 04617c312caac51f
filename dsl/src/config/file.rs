//! Typed access to a `config.json`. A null is the same as an absent key, as in transformers.

use std::rc::Rc;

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
#[derive(Clone)]
pub(crate) struct Config {
    file: Rc<Value>,
    /// What the family's code assumes where the file has no such key.
    defaults: Rc<Value>,
    /// Keys that stand somewhere else in this file, or nowhere if that is empty. The first match wins.
    moved: Vec<(String, String)>,
}

/// The keys of a multimodal file that are not in its `text_config`, or that override those there.
const OUTER_KEYS: [&str; 3] = ["architectures", "quantization_config", "tie_word_embeddings"];

impl Config {
    pub fn parse(bytes: &[u8]) -> Result<Config, ConfigError> {
        if bytes.len() > MAX_CONFIG_BYTES {
            let most = MAX_CONFIG_BYTES >> 20;
            return Err(ConfigError::Unreadable(format!("it is over {most} MiB")));
        }
        let text = unicode(bytes).map_err(ConfigError::Unreadable)?;
        match serde_json::from_str(text.trim_start_matches('\u{feff}')) {
            Ok(object @ Value::Object(_)) => Ok(Config::of(object)),
            Ok(_) => Err(ConfigError::Unreadable("it is not a JSON object".into())),
            Err(error) => Err(ConfigError::Unreadable(format!("it is not JSON: {error}"))),
        }
    }

    fn of(file: Value) -> Config {
        Config { file: Rc::new(file), defaults: Rc::default(), moved: Vec::new() }
    }

    /// That of a multimodal checkpoint's text model.
    pub fn text_model(&self) -> Option<Config> {
        let mut inner = self.file.get("text_config")?.as_object()?.clone();
        inner.extend(
            OUTER_KEYS.iter().filter_map(|&key| Some((key.into(), self.get(key)?.clone()))),
        );
        Some(Config { file: Rc::new(inner.into()), ..self.clone() })
    }

    pub fn with_defaults(&self, defaults: Value) -> Config {
        Config { defaults: Rc::new(defaults), ..self.clone() }
    }

    /// As one layer sees it: with its entry of `per_layer_config`, and then these keys moved.
    pub fn for_layer(&self, layer: usize, moved: &[(&str, &str)]) -> Config {
        const KEY: &str = "per_layer_config";
        let number = self.keys(KEY).find(|number| number.parse() == Ok(layer));
        let own = number.map(|number| format!("{KEY}.{number}")).unwrap_or_default();
        let own = self.keys(&own).map(|key| (key.into(), format!("{own}.{key}")));
        let moved = own.chain(moved.iter().map(|&(from, to)| (from.into(), to.into())));
        Config { moved: moved.collect(), ..self.clone() }
    }

    fn get(&self, key: &str) -> Option<&Value> {
        find(&self.file, key).filter(|value| !value.is_null())
    }

    /// Those of the object at `key`.
    fn keys<'a>(&'a self, key: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        self.get(key)
            .and_then(Value::as_object)
            .into_iter()
            .flat_map(|it| it.keys())
            .map(|it| &**it)
    }

    /// Whether the key is there, as `null`. To most settings that is the same as its absence.
    pub fn is_null(&self, key: &str) -> bool {
        self.spellings(key).iter().any(|key| find(&self.file, key).is_some_and(Value::is_null))
    }

    /// Whether the family's code has this key.
    pub fn has_default(&self, key: &str) -> bool {
        self.defaults.get(key).is_some()
    }

    /// A `null` turns a default off, and an object replaces the default one whole.
    fn default(&self, keys: &[String]) -> Option<&Value> {
        let object = |key: &String| self.get(key.split_once('.')?.0);
        let has_object = keys.iter().any(|key| object(key).is_some());
        let applies =
            |key: &&String| find(&self.file, key).is_none() && !(has_object && key.contains('.'));
        keys.iter()
            .filter(applies)
            .find_map(|key| find(&self.defaults, key))
            .filter(|it| !it.is_null())
    }

    fn spellings(&self, keys: &str) -> Vec<String> {
        let spell = |key: &str| match key.strip_prefix("rope.") {
            Some(key) => vec![format!("rope_scaling.{key}"), format!("rope_parameters.{key}")],
            None => vec![key.into()],
        };
        let place = |key: String| {
            let (first, rest) = key.split_at(key.find('.').unwrap_or(key.len()));
            match self.moved.iter().find(|(from, _)| from == first) {
                Some((_, to)) => (!to.is_empty()).then(|| format!("{to}{rest}")),
                None => Some(key),
            }
        };
        keys.split_whitespace().flat_map(spell).filter_map(place).collect()
    }

    /// Every spelling that is present must convert, and to one value. `kind` says what converts.
    pub fn read<V: Term>(
        &self,
        keys: &str,
        kind: &str,
        convert: impl Fn(&Value) -> Option<V>,
    ) -> Said<V> {
        let keys = self.spellings(keys);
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
        let default = || {
            let value = self.default(&keys)?;
            let source = Source::Default { keys: keys.join(" or "), meaning: value.to_string() };
            Some(convert(value).ok_or_else(|| source.must_be(kind)).map(|value| (value, source)))
        };
        let held = agreed.or_else(default).transpose();
        Said::new(keys, held)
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
        let refusal = |key: &str| {
            self.read(key, &kind, |value| is_allowed(value).then_some(true)).stated().err()
        };
        keys.split_whitespace().filter_map(refusal).collect()
    }

    /// A line for each key of these objects that is not `known`.
    pub fn strangers(&self, objects: &str, known: &str) -> Vec<String> {
        let is_known = |key: &str| known.split_whitespace().any(|known| known == key);
        let within = |object: &String| {
            let Some(Value::Object(entries)) = self.get(object) else {
                return self
                    .get(object)
                    .map(|_| format!("`{object}` must be an object"))
                    .into_iter()
                    .collect();
            };
            let strange = entries.iter().filter(|(key, value)| !is_known(key) && !value.is_null());
            let line = |(key, _): (&String, _)| {
                format!("`{object}.{}` is not understood", clipped(&key.escape_debug().to_string()))
            };
            strange.map(line).collect::<Vec<_>>()
        };
        self.spellings(objects).iter().flat_map(within).collect()
    }
}

fn find<'a>(object: &'a Value, key: &str) -> Option<&'a Value> {
    key.split('.').try_fold(object, Value::get)
}

pub(super) fn count(value: &Value) -> Option<u32> {
    let number = value.as_f64()?;
    (number.fract() == 0.0 && (0.0..=u32::MAX.into()).contains(&number)).then_some(number as u32)
}
