//! Typed access to a `config.json`. A null is the same as an absent key, as in transformers.

use serde_json::Value;

use super::ImportError;
use crate::diagnostic::clipped;
use crate::source::unicode;

/// The largest `config.json`. Lists of unquantised modules make some tens of kilobytes.
pub const MAX_CONFIG_BYTES: usize = 8 << 20;

pub(super) type Result<T> = std::result::Result<T, ImportError>;

pub(super) struct Config(Value);

impl Config {
    pub fn parse(bytes: &[u8]) -> Result<Config> {
        if bytes.len() > MAX_CONFIG_BYTES {
            return Err(ImportError::Unreadable(format!(
                "it is over {} MiB",
                MAX_CONFIG_BYTES >> 20
            )));
        }
        let text = unicode(bytes).map_err(ImportError::Unreadable)?;
        match serde_json::from_str(text.trim_start_matches('\u{feff}')) {
            Ok(object @ Value::Object(_)) => Ok(Config(object)),
            Ok(_) => Err(ImportError::Unreadable("it is not a JSON object".into())),
            Err(error) => Err(ImportError::Unreadable(format!("it is not JSON: {error}"))),
        }
    }

    /// `key` may have dots.
    pub fn get(&self, key: &str) -> Option<&Value> {
        key.split('.').try_fold(&self.0, Value::get).filter(|value| !value.is_null())
    }

    /// The first of `keys` that is present, converted. `kind` completes "`key` must be …".
    pub fn read<'a, T>(
        &'a self,
        keys: &[&str],
        kind: &'static str,
        convert: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some((key, value)) = keys.iter().find_map(|key| Some((key, self.get(key)?))) else {
            return Ok(None);
        };
        let found = || clipped(&value.to_string());
        let error = || ImportError::Invalid { key: key.to_string(), kind, found: found() };
        convert(value).map(Some).ok_or_else(error)
    }

    pub fn count(&self, key: &str) -> Result<u64> {
        self.any_count(&[key])?.ok_or_else(|| ImportError::Missing(key.into()))
    }

    pub fn count_or(&self, key: &str, default: u64) -> Result<u64> {
        Ok(self.any_count(&[key])?.unwrap_or(default))
    }

    pub fn any_count(&self, keys: &[&str]) -> Result<Option<u64>> {
        self.read(keys, "a whole number below 2^32", count)
    }

    pub fn real(&self, keys: &[&str]) -> Result<Option<f64>> {
        self.read(keys, "a number", Value::as_f64)
    }

    pub fn flag(&self, key: &str, default: bool) -> Result<bool> {
        Ok(self.read(&[key], "true or false", Value::as_bool)?.unwrap_or(default))
    }

    pub fn text(&self, keys: &[&str]) -> Result<Option<&str>> {
        self.read(keys, "a string", Value::as_str)
    }

    /// For each of `layers`, whether the list at `key` names the first of `words`. A string of
    /// their capital initials means the same.
    pub fn pattern(&self, key: &str, words: [&str; 2], layers: usize) -> Result<Option<Vec<bool>>> {
        let convert = |value: &Value| {
            let found: Option<Vec<usize>> = match value.as_str() {
                Some(initials) => (initials.to_lowercase().chars())
                    .map(|initial| words.iter().position(|word| word.starts_with(initial)))
                    .collect(),
                None => (value.as_array()?.iter())
                    .map(|name| words.iter().position(|word| name == word))
                    .collect(),
            };
            let found = found.filter(|found| found.len() == layers)?;
            Some(found.into_iter().map(|index| index == 0).collect())
        };
        self.read(&[key], "a list with a known kind for each layer", convert)
    }
}

/// Small enough that the product of two cannot overflow.
pub(super) fn count(value: &Value) -> Option<u64> {
    let number = value.as_f64()?;
    (number.fract() == 0.0 && (0.0..=u32::MAX.into()).contains(&number)).then_some(number as u64)
}
