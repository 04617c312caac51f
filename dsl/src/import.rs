//! Writes a model's spec from its `config.json`.

use std::collections::BTreeMap;
use std::path::Path;

use crate::Diagnostics;
use crate::check::MAX_NAME;
use crate::config::{
    Argument, Block, Blocks, Config, ConfigError, Declared, Family, Files, Naming,
};
use crate::model::{Hub, Layer};
use crate::syntax::quoted;

/// Why a `config.json` gives no spec.
#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error("the spec for this config.json is not valid:\n\n{0}")]
    Spec(#[from] Diagnostics),
    #[error(
        "{0:?} cannot name a model: use at most {MAX_NAME} letters, digits, `_`, `-` and `.`, \
         starting with a letter"
    )]
    Name(String),
}

/// The formatted spec of the model that `files` describe. Loading will accept those files.
pub fn import<'a>(
    files: impl Into<Files<'a>>,
    name: &str,
    source: Option<&Hub>,
) -> Result<String, ImportError> {
    if !is_name(name) {
        return Err(ImportError::Name(name.into()));
    }
    let files = files.into();
    let (config, declared) = (Config::parse(files.config)?, Declared::read(files)?);
    let family = Family::of(&config)?;
    let config = family.view(&config);
    let unsupported = |line| ConfigError::Unsupported(vec![line]);
    let layers = Blocks::layer_count(&config).value().map_err(unsupported)? as usize;
    let predictors = Blocks::predictor_count(&config).map_err(unsupported)?;
    let blocks = Blocks::read(&config, &family, layers);
    let refuse = |lines: Vec<String>| match lines.is_empty() {
        true => Ok(()),
        false => Err(ConfigError::Unsupported(lines)),
    };
    let faults = blocks.layers.iter().flat_map(|layer| &layer.faults);
    refuse(blocks.model.faults.iter().chain(faults).chain(&declared.faults).cloned().collect())?;

    let path = Path::new("model.plim");
    let naming = Naming::new(&family, files.names);
    let unread = naming.unread(layers..layers + predictors);
    let draft = draft(&blocks, unread, &naming.tensors(&config), name, source);
    let spec = crate::format(path, draft.as_bytes())?;
    let models = crate::models(path, &mut |_| Ok(spec.clone().into()))?;
    refuse(models.iter().flat_map(|model| blocks.differences(model)).collect())?;
    with_lines(spec, &declared.lines(&models[0], files)?)
}

/// A checked `spec` with more `lines` in its model, after its `head`.
fn with_lines(spec: String, lines: &[String]) -> Result<String, ImportError> {
    let mut draft: Vec<_> = spec.lines().collect();
    let after = draft.iter().position(|line| line.trim_start().starts_with("head "));
    let at = after.map_or(draft.len(), |head| head + 1);
    draft.splice(at..at, lines.iter().map(String::as_str));
    let (path, draft) = (Path::new("model.plim"), draft.join("\n") + "\n");
    let spec = crate::format(path, draft.as_bytes())?;
    crate::models(path, &mut |_| Ok(spec.clone().into()))?;
    Ok(spec)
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

fn draft(
    blocks: &Blocks,
    unread: Option<String>,
    tensors: &[String],
    name: &str,
    source: Option<&Hub>,
) -> String {
    let mut lines = vec!["plimsoll 1\n".to_owned()];
    lines.extend(blocks.notes.iter().flat_map(|note| note.lines()).map(|line| format!("# {line}")));
    lines.push(format!("model {name} {{"));
    lines.extend(source.map(|Hub { id, revision }| {
        format!("source = hub({}, revision = {})", quoted(id), quoted(revision))
    }));
    lines.extend(blocks.model.arguments.iter().map(Argument::to_string).chain(unread));
    lines.extend(layer_blocks(&blocks.layers));
    lines
        .extend((!tensors.is_empty()).then(|| format!("\ntensors {{\n{}\n}}", tensors.join("\n"))));
    lines.join("\n") + "\n}\n"
}

/// A block with each key's usual value, and then one for each exception.
fn layer_blocks(layers: &[Block<Layer>]) -> Vec<String> {
    let mut keys = Vec::new();
    for argument in layers.iter().flat_map(|layer| &layer.arguments) {
        if !keys.contains(&argument.key) {
            keys.push(argument.key);
        }
    }
    let (mut usual, mut exceptions) = (String::new(), Vec::new());
    for key in keys {
        let mut values = BTreeMap::<_, Vec<_>>::new();
        for (index, layer) in layers.iter().enumerate() {
            let value = layer.arguments.iter().find(|argument| argument.key == key);
            values.entry(value).or_default().push(index);
        }
        usual.extend(values.pop_first().and_then(|(value, _)| Some(format!("{}\n", value?))));
        exceptions.extend(values.into_iter().filter_map(|(value, layers)| {
            Some(format!("\nlayers {} {{\n{}\n}}", ranges(&layers), value?))
        }));
    }
    [vec![format!("\nlayers 0..{} {{\n{usual}}}", layers.len())], exceptions].concat()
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
