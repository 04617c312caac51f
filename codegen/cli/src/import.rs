//! Finds the `config.json` that a user means, on disk or on the hub.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use plimsoll_checkpoint::{QUANTISATION, tensor_types};
use plimsoll_dsl::config::{Files, MAX_CONFIG_BYTES};
use plimsoll_dsl::import::{import, name_from};
use plimsoll_dsl::model::Hub;

use crate::print;

/// Where a model comes from.
pub struct Source {
    config: Vec<u8>,
    quantisation: Option<Vec<u8>>,
    /// Each tensor's type, if the weights are at hand.
    tensors: Option<BTreeMap<String, String>>,
    names: Option<Vec<String>>,
    /// The repository's or the folder's name.
    title: String,
    pub place: Place,
}

pub enum Place {
    Hub(Hub),
    /// The folder that holds the configuration, and perhaps the weights.
    Folder(PathBuf),
}

pub fn run(source: &str, name: Option<&str>) -> Result<()> {
    let source = Source::find(source)?;
    print(&source.spec(name.unwrap_or(&name_from(&source.title)))?)
}

impl Source {
    /// A path that exists wins over a hub id of the same spelling.
    pub fn find(source: &str) -> Result<Source> {
        let path = Path::new(source);
        if path.exists() || source.starts_with(['.', '/', '~']) || source.ends_with(".json") {
            return Source::on_disk(path);
        }
        let page = source.strip_prefix("https://huggingface.co/").unwrap_or(source);
        let page = page.trim_end_matches('/');
        let (id, revision) = (page.split_once('@').or(page.split_once("/tree/")))
            .map_or((page, None), |(id, revision)| (id, Some(revision)));
        ensure!(
            Hub::is_id(id),
            "{source:?} is not a file, a folder or a hub id such as OWNER/NAME"
        );
        let hub = plimsoll_checkpoint::Hub::from_env();
        let resolved = hub
            .resolve(id, revision)
            .with_context(|| format!("{id} is not a path here, and cannot be read from the hub"))?;
        Ok(Source {
            config: resolved.config.into(),
            quantisation: hub.quantisation(id, &resolved.commit)?,
            tensors: None,
            names: hub.tensor_names(id, &resolved.commit)?,
            title: id.rsplit('/').next().unwrap_or(id).into(),
            place: Place::Hub(Hub { id: id.into(), revision: resolved.commit }),
        })
    }

    fn on_disk(path: &Path) -> Result<Source> {
        let file = if path.is_dir() { path.join("config.json") } else { path.into() };
        let config = read(&file)?;
        // Not the file's own target: in the hub's cache that is a blob, away from the weights.
        let folder = fs::canonicalize(Path::new(".").join(&file).with_file_name(""))?;
        let title = file.file_stem().filter(|stem| *stem != "config").or(folder.file_name());
        let title = title.map(OsStr::to_string_lossy).unwrap_or_default().into();
        // Only a checkpoint's own configuration speaks for the files beside it.
        let is_own = file.ends_with("config.json");
        let beside = Some(folder.join(QUANTISATION)).filter(|path| is_own && path.exists());
        let quantisation = beside.as_deref().map(read).transpose()?;
        // The weights may not all be there yet. If they are broken, start-up will say how.
        let tensors = is_own.then(|| tensor_types(&folder).ok()).flatten();
        let names = tensors.as_ref().map(|tensors| tensors.keys().cloned().collect());
        Ok(Source { config, quantisation, tensors, names, title, place: Place::Folder(folder) })
    }

    /// The model's spec.
    pub fn spec(&self, name: &str) -> Result<String> {
        let hub = match &self.place {
            Place::Hub(hub) => Some(hub),
            Place::Folder(_) => None,
        };
        let (quantisation, tensors) = (self.quantisation.as_deref(), self.tensors.as_ref());
        Ok(import(
            Files { config: &self.config, quantisation, tensors, names: self.names.as_deref() },
            name,
            hub,
        )?)
    }
}

/// A file's bytes, or more than are allowed of them.
fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_CONFIG_BYTES as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    Ok(bytes)
}
