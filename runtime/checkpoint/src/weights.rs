//! A checkpoint's tensors, by name.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use safetensors::Dtype;
use serde::Deserialize;

use crate::shard::{Shard, Span};
use crate::stamp::Stamp;
use crate::{CONFIG, EXTRAS, Error, Result, TOKENIZER, TOOL_TEMPLATE};

pub(crate) const SINGLE: &str = "model.safetensors";
pub(crate) const INDEX: &str = "model.safetensors.index.json";

/// The tensors of a checkpoint folder, or seeded stand-ins of any name and shape.
pub struct Weights {
    shards: Vec<Shard>,
    pub(crate) tensors: BTreeMap<String, Tensor>,
    /// The names under which other tensors are read.
    pub(crate) aliases: BTreeMap<String, String>,
    pub(crate) seed: Option<u64>,
    /// Of every file that can change an answer, with the shards last.
    stamps: Vec<Stamp>,
}

pub(crate) struct Tensor {
    shard: usize,
    /// Within the shard's file.
    pub(crate) bytes: Range<usize>,
    pub(crate) dtype: Dtype,
    pub(crate) shape: Vec<usize>,
    pub(crate) read: AtomicBool,
}

impl Weights {
    /// Maps a folder's safetensors, single or sharded, and checks that each file is whole.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self> {
        let dir = dir.as_ref();
        let others = [CONFIG, TOKENIZER, INDEX, TOOL_TEMPLATE].into_iter().chain(EXTRAS);
        let stamps = others.map(|name| Stamp::of(dir.join(name))).collect();
        let mut weights = Self { seed: None, stamps, ..Self::random(0) };
        let added =
            shard_names(dir)?.iter().try_for_each(|file| weights.add_shard(&dir.join(file)));
        weights.check_unchanged().and(added).map(|()| weights)
    }

    /// Fails if a file of the checkpoint has changed since [`Weights::open`], or could not be read.
    /// Whatever was made from it, an error included, then means nothing.
    pub fn check_unchanged(&self) -> Result<()> {
        self.stamps.iter().rev().try_for_each(Stamp::check)?;
        self.shards.iter().try_for_each(Shard::check_reads)
    }

    /// Weights that depend only on the seed and each tensor's name, scaled to keep activations
    /// near unit size. They say nothing of a model's answers.
    pub fn random(seed: u64) -> Self {
        let (tensors, aliases) = Default::default();
        Self { shards: Vec::new(), tensors, aliases, seed: Some(seed), stamps: Vec::new() }
    }

    pub(crate) fn span(&self, tensor: &Tensor, bytes: Range<usize>) -> Span<'_> {
        self.shards[tensor.shard].span(bytes)
    }

    pub(crate) fn tensor(&self, name: &str) -> Result<&Tensor> {
        let name = self.aliases.get(name).map_or(name, String::as_str);
        self.tensors.get(name).ok_or_else(|| Error::MissingTensor(name.into()))
    }

    /// A tensor of exactly this shape, which then counts as read.
    pub(crate) fn find(&self, name: &str, shape: &[usize]) -> Result<&Tensor> {
        let tensor = self.tensor(name)?;
        if tensor.shape != shape {
            let (found, needed) = (tensor.shape.clone(), shape.to_vec());
            return Err(Error::Shape { name: name.into(), found, needed });
        }
        tensor.read.store(true, Ordering::Relaxed);
        Ok(tensor)
    }

    fn add_shard(&mut self, path: &Path) -> Result<()> {
        self.stamps.push(Stamp::of(path.to_owned()));
        let (shard, metadata) = Shard::open(path)?;
        for (name, info) in metadata.tensors() {
            if self.tensors.contains_key(&name) {
                return Err(Error::malformed(path, format!("{name} is in another shard too")));
            }
            let (start, end) = info.data_offsets;
            let tensor = Tensor {
                shard: self.shards.len(),
                bytes: shard.data_start + start..shard.data_start + end,
                dtype: info.dtype,
                shape: info.shape.clone(),
                read: AtomicBool::new(false),
            };
            self.tensors.insert(name, tensor);
        }
        self.shards.push(shard);
        Ok(())
    }
}

/// The name and the type, such as `BF16`, of each tensor in a folder.
pub fn tensor_types(dir: &Path) -> Result<BTreeMap<String, String>> {
    let tensors = Weights::open(dir)?.tensors.into_iter();
    Ok(tensors.map(|(name, tensor)| (name, tensor.dtype.to_string())).collect())
}

/// The names of the files that hold a folder's tensors. As in transformers, a single file wins.
pub(crate) fn shard_names(dir: &Path) -> Result<BTreeSet<String>> {
    let entries = fs::read_dir(dir).map_err(Error::io(dir))?;
    let files: BTreeSet<_> = entries.flatten().map(|entry| entry.path()).collect();
    if files.contains(&dir.join(SINGLE)) {
        return Ok([SINGLE.to_owned()].into());
    }
    if files.contains(&dir.join(INDEX)) {
        return indexed_shards(&dir.join(INDEX));
    }
    let pickle = files.into_iter().find(|file| is_pickle(&file.to_string_lossy()));
    Err(pickle.map_or_else(|| Error::NoWeights(dir.to_owned()), Error::Pickle))
}

fn is_pickle(name: &str) -> bool {
    [".bin", ".pt", ".pth", ".ckpt", ".pkl"].iter().any(|ending| name.ends_with(ending))
}

/// Each tensor that an index lists, and its shard.
pub(crate) fn weight_map(index: &Path) -> Result<BTreeMap<String, String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let text = fs::read(index).map_err(Error::io(index))?;
    let parsed: Index = serde_json::from_slice(&text).map_err(|e| Error::malformed(index, e))?;
    Ok(parsed.weight_map)
}

/// The shards that an index lists. Each must be a file beside it.
pub(crate) fn indexed_shards(index: &Path) -> Result<BTreeSet<String>> {
    let shards: BTreeSet<_> = weight_map(index)?.into_values().collect();
    match shards.iter().find(|name| name.contains(['/', '\\']) || !name.ends_with(".safetensors")) {
        Some(name) => {
            Err(Error::malformed(index, format!("{name:?} is not a shard in its folder")))
        }
        None => Ok(shards),
    }
}
