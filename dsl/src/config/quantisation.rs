//! The one reading of how a checkpoint says that it is quantised.
//!
//! Start-up holds a spec to the format. Which matrices have it is for their tensors to say, so the
//! lists of modules serve only `import`.

mod methods;
mod modules;
mod object;

use std::collections::BTreeMap;

use plimsoll_ir::{Element, Packing, Stored};
use serde_json::Value;

use self::object::Object;
use super::{ConfigError, MAX_CONFIG_BYTES};
use crate::model::Model;
use crate::quantisation::spelled;
use crate::source::unicode;

const SIDECAR: &str = "hf_quant_config.json";

/// What is read of a checkpoint.
#[derive(Clone, Copy, Default)]
pub struct Files<'a> {
    pub config: &'a [u8],
    /// `hf_quant_config.json`, if there is one.
    pub quantisation: Option<&'a [u8]>,
    /// Each tensor's type, such as `BF16`, if the weights are at hand.
    pub tensors: Option<&'a BTreeMap<String, String>>,
    /// Each tensor's name, if the weights or their index are.
    pub names: Option<&'a [String]>,
}

/// A `config.json` alone.
impl<'a, T: AsRef<[u8]> + ?Sized> From<&'a T> for Files<'a> {
    fn from(config: &'a T) -> Files<'a> {
        Files { config: config.as_ref(), ..Files::default() }
    }
}

/// What the files say.
#[derive(Default)]
pub(crate) struct Declared {
    stored: Option<Stored>,
    /// The file and the key that say so.
    source: String,
    /// The modules that are left as floats, as the files spell them.
    ignored: Vec<String>,
    /// The head and the small gates are quantised too, unless they are among those.
    covers_all: bool,
    /// The files ask for these to be quantised as well.
    activations: bool,
    cache: bool,
    pub faults: Vec<String>,
}

impl Declared {
    pub fn read(files: Files) -> Result<Declared, ConfigError> {
        let config = json("config.json", files.config)?;
        let sidecar = files.quantisation.map(|bytes| json(SIDECAR, bytes)).transpose()?;
        let mut declared = Declared::default();
        let dtypes = ["/dtype", "/torch_dtype", "/text_config/dtype", "/text_config/torch_dtype"];
        let is_bf16 =
            dtypes.iter().find_map(|key| config.pointer(key)?.as_str()) == Some("bfloat16");
        let is_bf16 = files.tensors.map_or(is_bf16, |tensors| {
            tensors.iter().all(|(name, dtype)| !name.ends_with("weight_scale") || dtype == "BF16")
        });
        let scales = if is_bf16 { Element::Bf16 } else { Element::F32 };

        let keys = ["quantization_config", "compression_config", "quantization"];
        let keys = keys.into_iter().flat_map(|key| [key.to_owned(), format!("text_config.{key}")]);
        let places = keys.filter_map(|key| {
            let value = key.split('.').try_fold(&config, Value::get).filter(|it| !it.is_null())?;
            Some((format!("config.json has `{key}`"), key, value))
        });
        let beside = sidecar.iter().map(|file| {
            let (key, value) = match file.get("quantization") {
                Some(inner) => (format!("{SIDECAR}: quantization"), inner),
                None => (format!("{SIDECAR}:"), file),
            };
            (format!("the checkpoint has {SIDECAR}"), key, value)
        });
        for (source, key, value) in places.chain(beside) {
            let mut object = Object::new(key, value);
            let stored = methods::read(&mut object, scales, &mut declared);
            declared.faults.extend(object.finish());
            match (declared.stored, stored) {
                (None, Some(_)) => (declared.stored, declared.source) = (stored, source),
                (Some(first), Some(other)) if first != other => declared.faults.push(format!(
                    "{} for {}, but {source} for {}",
                    declared.source,
                    spelled(Some(first), vec![]),
                    spelled(stored, vec![]),
                )),
                (_, None) | (Some(_), Some(_)) => {}
            }
        }
        Ok(declared)
    }

    /// A line for each way in which the files do not go with a spec.
    pub fn differences(self, model: &Model) -> Vec<String> {
        // Only the scales themselves can say how wide they are.
        let format =
            |stored: Option<Stored>| match stored.zip(stored.and_then(|it| it.encoding.scales)) {
                Some((stored, scales)) if stored.packing == Packing::Words => {
                    spelled(Some(Stored::int4(scales.columns, Element::F32)), vec![])
                }
                _ => spelled(stored, vec![]),
            };
        let (ours, theirs) = (format(model.matrices.stored), format(self.stored));
        if !self.faults.is_empty() || ours == theirs {
            return self.faults;
        }
        let found = match self.stored {
            Some(_) => format!("{} for {theirs}", self.source),
            None => "config.json has no quantization_config".into(),
        };
        vec![format!("`matrices`: the spec has {ours}, but {found}")]
    }

    /// The spec's lines for `model`, which has none yet.
    pub fn lines(&self, model: &Model, files: Files) -> Result<Vec<String>, ConfigError> {
        let lists = match files.tensors {
            Some(tensors) => modules::by_tensors(model, self.stored, tensors),
            None => modules::by_name(model, &self.ignored, self.covers_all),
        };
        let lists = lists.map_err(|line| ConfigError::Unsupported(vec![line]))?;
        if self.stored.is_none() {
            return Ok(Vec::new());
        }
        let lists = ["except", "also"].into_iter().zip(lists).filter(|(_, list)| !list.is_empty());
        let lists = lists.map(|(key, list)| {
            let quoted: Vec<_> =
                list.iter().map(|pattern| crate::syntax::quoted(pattern)).collect();
            format!("{key} = [{}]", quoted.join(", "))
        });
        let notes = [(self.activations, "Activations stay"), (self.cache, "The KV cache stays")];
        let notes = notes.into_iter().filter(|(is_asked, _)| *is_asked).map(|(_, what)| {
            format!(
                "# {what} at the deployment's precision, though the checkpoint asks for fewer bits."
            )
        });
        Ok(notes.chain([format!("matrices = {}", spelled(self.stored, lists.collect()))]).collect())
    }
}

fn json(file: &str, bytes: &[u8]) -> Result<Value, ConfigError> {
    let fault =
        |reason: String| ConfigError::Unsupported(vec![format!("{file} cannot be read: {reason}")]);
    if bytes.len() > MAX_CONFIG_BYTES {
        return Err(fault(format!("it is over {} MiB", MAX_CONFIG_BYTES >> 20)));
    }
    let text = unicode(bytes).map_err(fault)?;
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| fault(format!("it is not JSON: {error}")))
}
