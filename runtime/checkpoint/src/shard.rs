//! One mapped safetensors file.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use safetensors::tensor::Metadata;

use crate::mapping::Mapping;
use crate::{Error, Result};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// The header's length comes first, as a little-endian `u64`.
const PREFIX_BYTES: usize = 8;

pub(crate) struct Shard {
    path: PathBuf,
    map: Mapping,
    /// Where the tensors' offsets count from.
    pub(crate) data_start: usize,
}

impl Shard {
    /// Maps a file and checks that its header describes exactly its bytes.
    pub(crate) fn open(path: &Path) -> Result<(Self, Metadata)> {
        let file = File::open(path).map_err(Error::io(path))?;
        let map = Mapping::new(&file).map_err(Error::io(path))?;
        let found = map.len() as u64;
        let cut_short = |needed| Error::CutShort { path: path.to_owned(), found, needed };

        if map.starts_with(b"version https://git-lfs") {
            return Err(Error::malformed(path, "it is a Git LFS pointer; run `git lfs pull`"));
        }
        let prefix = map.first_chunk().ok_or_else(|| cut_short(PREFIX_BYTES as u64))?;
        let header_bytes = u64::from_le_bytes(*prefix);
        if header_bytes > MAX_HEADER_BYTES {
            return Err(Error::malformed(path, "it does not start with a safetensors header"));
        }
        let data_start = PREFIX_BYTES + header_bytes as usize;
        let header =
            map.get(PREFIX_BYTES..data_start).ok_or_else(|| cut_short(data_start as u64))?;
        // The parser reads bytes twice, so it gets a copy that nothing can change.
        let header = header.to_vec();
        let metadata: Metadata = serde_json::from_slice(&header)
            .map_err(|error| Error::malformed(path, format!("its header is wrong: {error}")))?;

        let needed = (data_start as u64).saturating_add(metadata.data_len() as u64);
        if found < needed {
            return Err(cut_short(needed));
        }
        if found > needed {
            let reason = format!("it has {found} bytes, but its header describes {needed}");
            return Err(Error::malformed(path, reason));
        }
        Ok((Self { path: path.to_owned(), map, data_start }, metadata))
    }

    /// Fails if any read so far did not get the file's bytes.
    pub(crate) fn check_reads(&self) -> Result<()> {
        match self.map.has_failed() {
            true => Err(Error::io(&self.path)(io::Error::other("part of it could not be read"))),
            false => Ok(()),
        }
    }

    pub(crate) fn span(&self, range: Range<usize>) -> Span<'_> {
        Span { map: &self.map, range }
    }
}

/// Bytes of a shard. Their pages leave the resident set when the span is dropped.
pub(crate) struct Span<'a> {
    map: &'a Mapping,
    range: Range<usize>,
}

impl Span<'_> {
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.map[self.range.clone()]
    }

    /// Unmaps the pages under part of the span. Reading them again is slower, but still right.
    pub(crate) fn release(&self, part: Range<usize>) {
        let length = part.end.min(self.range.len()).saturating_sub(part.start);
        if length == 0 {
            return;
        }
        let start = self.range.start + part.start;
        self.map.release(start..start + length);
    }
}

impl Drop for Span<'_> {
    fn drop(&mut self) {
        self.release(0..self.range.len());
    }
}
