//! A value that follows its files.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use ring::digest::{Context, SHA256};

const MAX_FILE_BYTES: u64 = 16 << 20;

type Parse<T> = Box<dyn Fn(&[Vec<u8>]) -> Result<T, String> + Send + Sync>;

/// The last good reading of some files. It goes by their content, not their times or inodes, so an
/// edit, a rename and a swap of any link on the way all count as changes.
pub struct Watched<T> {
    paths: Vec<PathBuf>,
    parse: Parse<T>,
    current: RwLock<Arc<T>>,
    versions: Mutex<Versions>,
}

/// Digests of the files' content, or of the error that reading them gave.
struct Versions {
    /// At the last look.
    seen: Vec<u8>,
    /// At the last attempt to parse, good or bad.
    tried: Vec<u8>,
}

/// Why files were not taken.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{files}: {reason}")]
pub struct FileError {
    files: String,
    reason: String,
}

impl FileError {
    pub(crate) fn new(paths: &[impl AsRef<Path>], reason: impl ToString) -> Self {
        let names: Vec<_> = paths.iter().map(|path| path.as_ref().to_string_lossy()).collect();
        Self { files: names.join(" and "), reason: reason.to_string() }
    }
}

/// What a server needs in order to keep a [`Watched`] of any type current.
pub trait Reload: Send + Sync {
    /// Parses the files if they have changed, or if `forced`; `None` if it did not. A change is
    /// taken on the second look that sees it, so that a file is not read in mid-write. After an
    /// error the old value stays.
    fn reload(&self, forced: bool) -> Option<Result<(), FileError>>;

    fn paths(&self) -> &[PathBuf];
}

impl<T> Watched<T> {
    /// `parse` gets the content of each path, in order.
    pub fn open(
        paths: Vec<PathBuf>,
        parse: impl Fn(&[Vec<u8>]) -> Result<T, String> + Send + Sync + 'static,
    ) -> Result<Self, FileError> {
        let (contents, version) = read_all(&paths);
        let value = parse(&contents?).map_err(|reason| FileError::new(&paths, reason))?;
        let versions = Mutex::new(Versions { seen: version.clone(), tried: version });
        Ok(Self { paths, parse: Box::new(parse), current: RwLock::new(Arc::new(value)), versions })
    }

    pub fn current(&self) -> Arc<T> {
        self.current.read().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

impl<T: Send + Sync> Reload for Watched<T> {
    fn reload(&self, forced: bool) -> Option<Result<(), FileError>> {
        let mut versions = self.versions.lock().unwrap_or_else(PoisonError::into_inner);
        let (contents, version) = read_all(&self.paths);
        let settled = std::mem::replace(&mut versions.seen, version.clone()) == version;
        if !forced && (!settled || versions.tried == version) {
            return None;
        }
        versions.tried = version;
        Some(contents.and_then(|contents| {
            let value = (self.parse)(&contents).map_err(|why| FileError::new(&self.paths, why))?;
            *self.current.write().unwrap_or_else(PoisonError::into_inner) = Arc::new(value);
            Ok(())
        }))
    }

    fn paths(&self) -> &[PathBuf] {
        &self.paths
    }
}

fn read_all(paths: &[PathBuf]) -> (Result<Vec<Vec<u8>>, FileError>, Vec<u8>) {
    let contents: Result<Vec<_>, _> = paths.iter().map(|path| read_file(path)).collect();
    let mut version = Context::new(&SHA256);
    match &contents {
        Ok(contents) => contents.iter().for_each(|content| version.update(content)),
        Err(error) => version.update(error.to_string().as_bytes()),
    }
    (contents, version.finish().as_ref().to_vec())
}

/// Reads a file of keys or certificates, which may have up to 16 MiB.
pub fn read_file(path: &Path) -> Result<Vec<u8>, FileError> {
    let read = || {
        let mut content = Vec::new();
        if File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut content)? as u64
            > MAX_FILE_BYTES
        {
            return Err(io::Error::other("it is over the limit of 16 MiB"));
        }
        Ok(content)
    };
    read().map_err(|error| FileError::new(&[path], error))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_settled_change_is_taken_and_a_bad_one_is_reported_once() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("number");
        fs::write(&path, "1").unwrap();
        let parse = |files: &[Vec<u8>]| {
            String::from_utf8_lossy(&files[0]).parse::<u8>().map_err(|error| error.to_string())
        };
        let watched = Watched::open(vec![path.clone()], parse).unwrap();
        let look = |forced| (watched.reload(forced).map(|done| done.is_ok()), *watched.current());

        fs::write(&path, "2").unwrap();
        assert_eq!(look(false), (None, 1));
        fs::write(&path, "23").unwrap();
        assert_eq!([false; 3].map(look), [(None, 1), (Some(true), 23), (None, 23)]);
        fs::write(&path, "x").unwrap();
        assert_eq!([false; 3].map(look), [(None, 23), (Some(false), 23), (None, 23)]);
        fs::remove_file(&path).unwrap();
        assert_eq!(look(true), (Some(false), 23));
        fs::write(&path, "4").unwrap();
        assert_eq!(look(true), (Some(true), 4));
    }
}
