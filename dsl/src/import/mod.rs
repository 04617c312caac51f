//! Writes a model's spec from its `config.json`.

mod config;
mod families;

use std::path::Path;

use serde_json::Value;

use self::config::Config;
pub use self::config::MAX_CONFIG_BYTES;
use self::families::{Family, LayerKey, Rope, real};
use crate::Diagnostics;
use crate::check::MAX_NAME;
use crate::diagnostic::clipped;
use crate::expectations::{Expectation, of_config};
use crate::model::{Hub, MAX_LAYERS};
use crate::syntax::quoted;

/// Why a `config.json` gives no spec.
#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error("config.json cannot be read: {0}")]
    Unreadable(String),
    #[error("config.json has no `{0}`")]
    Missing(String),
    #[error("`{key}` in config.json must be {kind}, not {found}")]
    Invalid { key: String, kind: &'static str, found: String },
    #[error("the architecture `{found}` is not supported: it must be the causal model of {known}")]
    Architecture { found: String, known: String },
    #[error("config.json has settings that are not supported:\n  {}", .0.join("\n  "))]
    Unsupported(Vec<String>),
    #[error("the spec for this config.json is not valid:\n\n{0}")]
    Spec(#[from] Diagnostics),
    #[error(
        "{0:?} cannot name a model: use at most {MAX_NAME} letters, digits, `_`, `-` and `.`, \
         starting with a letter"
    )]
    Name(String),
}

/// The formatted spec of the model that `config` describes. Loading will accept that `config`.
pub fn import(config: &[u8], name: &str, source: Option<&Hub>) -> Result<String, ImportError> {
    if !is_name(name) {
        return Err(ImportError::Name(name.into()));
    }
    let config = Config::parse(config)?;
    let path = Path::new("model.plim");
    let spec = crate::format(path, draft(&config, name, source)?.as_bytes())?;
    let models = crate::models(path, &mut |_| Ok(spec.clone().into()))?;
    let expected = models.iter().flat_map(of_config);
    let unmet: Vec<_> = expected.flat_map(|expectation| unmet(&expectation, &config)).collect();
    if unmet.is_empty() { Ok(spec) } else { Err(ImportError::Unsupported(unmet)) }
}

/// A model's name, made from a folder's or a repository's.
pub fn name_from(title: &str) -> String {
    let words: Vec<_> =
        title.split(|found| !is_name_part(found)).filter(|word| !word.is_empty()).collect();
    let name = words.join("-").to_lowercase();
    let name = match name.chars().next() {
        Some(first) if first.is_ascii_alphabetic() => name,
        Some(_) => format!("model-{name}"),
        None => "model".into(),
    };
    name.chars().take(MAX_NAME).collect()
}

fn is_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && name.chars().all(is_name_part)
        && name.len() <= MAX_NAME
}

fn is_name_part(found: char) -> bool {
    found.is_ascii_alphanumeric() || "_-.".contains(found)
}

fn draft(config: &Config, name: &str, source: Option<&Hub>) -> Result<String, ImportError> {
    let family = Family::of(config)?;
    let rope = Rope::of(config)?;
    let layers = config.read(&["num_hidden_layers"], "from 1 to 1,024", |value| {
        config::count(value)
            .map(|count| count as usize)
            .filter(|count| (1..=MAX_LAYERS).contains(count))
    })?;
    let layers = layers.ok_or_else(|| ImportError::Missing("num_hidden_layers".into()))?;
    let epsilon = config.real(&["rms_norm_eps"])?.unwrap_or(family.default_epsilon());
    let is_tied = config.flag("tie_word_embeddings", false)?;

    let mut lines = vec![format!("plimsoll 1\n\nmodel {name} {{")];
    lines.extend(source.map(|Hub { id, revision }| {
        format!("source = hub({}, revision = {})", quoted(id), quoted(revision))
    }));
    lines.push(format!("vocab = {}", config.count("vocab_size")?));
    lines.push(format!("hidden = {}", config.count("hidden_size")?));
    lines.push(format!("positions = {} tokens", rope.positions));
    lines.push(format!("norm = rms(eps = {})", real(epsilon)));
    lines.push(format!("head = {}", if is_tied { "tied" } else { "untied" }));
    if config.text(&["quantization_config.quant_method"])? == Some("fp8") {
        lines.push("matrices = fp8".into());
    }
    let predictors =
        config.count_or("num_nextn_predict_layers", 0)?.min(MAX_LAYERS as u64) as usize;
    if predictors > 0 {
        let patterns =
            (layers..layers + predictors).map(|layer| format!("\"model.layers.{layer}.*\""));
        let patterns = patterns.collect::<Vec<_>>().join(", ");
        lines.push(format!("unread = [{patterns}] # multi-token prediction"));
    }
    let keys = family.layer_keys(config, &rope, layers)?;
    lines.push(format!("\nlayers 0..{layers} {{"));
    lines.extend(keys.iter().map(|LayerKey { key, usual, .. }| format!("{key} = {usual}")));
    lines.push("}".into());
    for LayerKey { key, exception, .. } in keys {
        lines.extend(exception.map(|(value, layers)| {
            format!("\nlayers {} {{\n{key} = {value}\n}}", ranges(&layers))
        }));
    }
    Ok(lines.join("\n") + "\n}\n")
}

/// Ascending layers as runs with a constant step.
fn ranges(mut layers: &[usize]) -> String {
    let mut runs = Vec::new();
    while let [first, rest @ ..] = layers {
        let step = rest.first().map_or(1, |second| second - first);
        let length = (layers.iter().zip(0..))
            .take_while(|&(layer, nth)| *layer == first + nth * step)
            .count();
        let end = layers[length - 1] + 1;
        let (run, length) = match (step, length) {
            (1, 2..) => (format!("{first}..{end}"), length),
            (_, 3..) => (format!("{first}..{end} step {step}"), length),
            _ => (first.to_string(), 1),
        };
        runs.push(run);
        layers = &layers[length..];
    }
    runs.join(", ")
}

/// One line for each key that would stop the checkpoint from loading.
fn unmet(expectation: &Expectation, config: &Config) -> Vec<String> {
    let Expectation { what, keys, any_of, default, .. } = expectation;
    let mut found: Vec<_> = keys.iter().filter_map(|key| Some((key, config.get(key)?))).collect();
    if found.is_empty() {
        found.extend(keys.first().zip(default.as_ref()));
    }
    let is_expected = |value: &Value| any_of.iter().any(|expected| is_same(expected, value));
    let line = |(key, value): (&String, &Value)| {
        let expected = any_of.first().map_or("absent".into(), |value| clipped(&value.to_string()));
        format!("`{key}` is {}, but must be {expected} ({what})", clipped(&value.to_string()))
    };
    found.into_iter().filter(|(_, value)| !is_expected(value)).map(line).collect()
}

fn is_same(expected: &Value, found: &Value) -> bool {
    expected.as_f64().zip(found.as_f64()).map_or(expected == found, |(left, right)| left == right)
}
