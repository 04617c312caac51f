//! One digest of everything in a checkpoint that can change an answer.

use std::io::ErrorKind;
use std::path::Path;
use std::{fs, panic, thread};

use blake3::{Hash, Hasher};

use crate::{CONFIG, EXTRAS, Error, Result, TOKENIZER, TOOL_TEMPLATE, Weights};

/// Tensors are hashed in pieces, so that threads share the work and few pages stay mapped.
/// Operators pin digests, so this, and the layout below, must never change.
const PIECE_BYTES: usize = 4 << 20;

impl Weights {
    /// `blake3:HEX` over the tensors, the configuration, the tokenizer and the chat template. It
    /// depends neither on how the tensors are sharded nor on the number of threads.
    ///
    /// A template for tools, in a file of its own, adds `+HEX`. The rest is as released.
    pub fn digest(&self, dir: &Path, threads: usize) -> Result<String> {
        let mut all = Hasher::new_derive_key("plimsoll weights digest 1");
        let mut field = |bytes: &[u8]| {
            all.update(&(bytes.len() as u64).to_le_bytes()).update(bytes);
        };
        for name in [CONFIG, TOKENIZER].into_iter().chain(EXTRAS) {
            if let Some(content) = content(&dir.join(name))? {
                [name.as_bytes(), &content].into_iter().for_each(&mut field);
            }
        }
        for (name, tensor) in &self.tensors {
            field(name.as_bytes());
            field(tensor.dtype.to_string().as_bytes());
            let sizes = tensor.shape.iter().flat_map(|&size| (size as u64).to_le_bytes());
            field(&sizes.collect::<Vec<_>>());
        }
        for hash in self.piece_hashes(threads) {
            field(hash.as_bytes());
        }
        let tools = content(&dir.join(TOOL_TEMPLATE))?.map(|it| format!("+{}", blake3::hash(&it)));
        self.check_unchanged()?;
        Ok(format!("blake3:{}{}", all.finalize(), tools.unwrap_or_default()))
    }

    fn piece_hashes(&self, threads: usize) -> Vec<Hash> {
        let mut pieces = Vec::new();
        for tensor in self.tensors.values() {
            let starts = tensor.bytes.clone().step_by(PIECE_BYTES);
            pieces.extend(starts.map(|at| (tensor, at..tensor.bytes.end.min(at + PIECE_BYTES))));
        }
        let each = pieces.len().div_ceil(threads.max(1)).max(1);
        thread::scope(|scope| {
            let workers: Vec<_> = (pieces.chunks(each))
                .map(|share| {
                    let spans =
                        share.iter().map(|(tensor, bytes)| self.span(tensor, bytes.clone()));
                    scope.spawn(|| spans.map(|span| blake3::hash(span.bytes())).collect::<Vec<_>>())
                })
                .collect();
            let joined = workers.into_iter().map(|worker| worker.join());
            joined.flat_map(|done| done.unwrap_or_else(|e| panic::resume_unwind(e))).collect()
        })
    }
}

fn content(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some).map_err(Error::io(path)),
    }
}
