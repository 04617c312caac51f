//! Holds a checkpoint to what its spec says, beyond the tensors' shapes.

use std::fs;
use std::path::Path;
use std::sync::atomic::Ordering;

use serde::Deserialize;
use serde_json::Value;

use crate::{CONFIG, Error, Result, Weights};

/// How many unread tensors an error lists by name.
const NAMED_TENSORS: usize = 5;

/// What a spec implies of `config.json`, and which tensors its model may leave unread.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Expectations {
    config: Vec<Setting>,
    /// Names, in which `*` stands for any text.
    unread_tensors: Vec<String>,
}

#[derive(Debug, Deserialize)]
struct Setting {
    what: String,
    /// Dotted paths: the spellings of this setting in different versions of transformers.
    keys: Vec<String>,
    /// If this is empty, every key must be absent or null.
    any_of: Vec<Value>,
    /// What transformers assumes when no key is present.
    default: Option<Value>,
    /// Or the key that it reads in their place.
    fallback: Option<String>,
}

impl Expectations {
    /// Parses the JSON that the compiler embeds in a deployment.
    pub fn parse(json: &str) -> Result<Self> {
        serde_json::from_str(json).map_err(|error| Error::malformed(Path::new("the plan"), error))
    }

    /// Compares a folder's `config.json` with the spec, and reports every difference at once.
    pub fn check_config(&self, dir: &Path) -> Result<()> {
        let path = dir.join(CONFIG);
        let text = fs::read_to_string(&path).map_err(Error::io(&path))?;
        let config: Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| Error::malformed(&path, error))?;
        if !config.is_object() {
            return Err(Error::malformed(&path, "it is not a JSON object"));
        }
        let differences: Vec<_> =
            self.config.iter().flat_map(|setting| setting.differences(&config)).collect();
        if differences.is_empty() { Ok(()) } else { Err(Error::Differs(differences)) }
    }

    /// After loading, fails if the model ignored a tensor: a bias or a layer that the spec lacks
    /// would otherwise give wrong answers in silence.
    pub fn check_all_read(&self, weights: &Weights) -> Result<()> {
        let excused = |name: &str| self.unread_tensors.iter().any(|glob| matches(glob, name));
        let unread: Vec<_> = (weights.tensors.iter())
            .filter(|(name, tensor)| !tensor.read.load(Ordering::Relaxed) && !excused(name))
            .map(|(name, _)| name.as_str())
            .collect();
        if unread.is_empty() {
            return Ok(());
        }
        let (named, rest) = unread.split_at(unread.len().min(NAMED_TENSORS));
        let more =
            if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
        Err(Error::Differs(vec![format!("the spec has no use for {}{more}", named.join(", "))]))
    }
}

impl Setting {
    fn differences(&self, config: &Value) -> Vec<String> {
        let agrees = |found: &Value| self.any_of.iter().any(|wanted| same(found, wanted));
        let wanted = self.any_of.iter().map(Value::to_string).collect::<Vec<_>>().join(" or ");
        let wanted = if wanted.is_empty() { "none" } else { &wanted };
        let report = |found| format!("{}: the spec has {wanted}, but {CONFIG} {found}", self.what);

        let find = |key: &String| {
            let value = key.split('.').try_fold(config, |at, part| at.get(part))?;
            (!value.is_null()).then(|| (key.clone(), value))
        };
        let mut present: Vec<_> = self.keys.iter().filter_map(find).collect();
        if present.is_empty() {
            present.extend(self.fallback.as_ref().and_then(find));
        }
        match &self.default {
            Some(default) if present.is_empty() && !agrees(default) => {
                vec![report(format!("has no {}, which means {default}", self.keys.join(" or ")))]
            }
            _ => (present.into_iter().filter(|(_, value)| !agrees(value)))
                .map(|(key, value)| report(format!("has {key} = {value}")))
                .collect(),
        }
    }
}

/// Equality, but for the rounding of numbers that are not whole.
fn same(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(a), Value::Number(b)) if a.is_f64() || b.is_f64() => (a.as_f64())
            .zip(b.as_f64())
            .is_some_and(|(a, b)| (a - b).abs() <= 1e-6 * a.abs().max(b.abs())),
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(a, b))
        }
        _ => a == b,
    }
}

/// The earliest place for each part leaves most room for the rest, so nothing is tried twice.
pub(crate) fn matches(glob: &str, name: &str) -> bool {
    let Some((head, tail)) = glob.split_once('*') else { return glob == name };
    let (middle, end) = tail.rsplit_once('*').unwrap_or(("", tail));
    let inner = name.strip_prefix(head).and_then(|rest| rest.strip_suffix(end));
    inner
        .and_then(|inner| {
            middle.split('*').try_fold(inner, |rest, part| Some(rest.split_once(part)?.1))
        })
        .is_some()
}
