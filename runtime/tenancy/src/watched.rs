//! A value that follows its files.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::thread;
use std::time::{Duration, SystemTime};

use ring::digest::{Context, SHA256};

const MAX_FILE_BYTES: u64 = 16 << 20;
/// The looks in a row that find files changing, after which they are taken as they are.
const BUSY_LOOKS: u32 = 3;
/// A busy file is read until it is the same across this pause, so many times at most.
const PAUSE: Duration = Duration::from_millis(2);
const PAUSES: usize = 25;

type Parse<T> = Box<dyn Fn(&[Vec<u8>]) -> Result<T, String> + Send + Sync>;

/// The last good reading of some files. It goes by their content, not their times or inodes, so an
/// edit, a rename and a swap of any link on the way all count as changes.
pub struct Watched<T> {
    paths: Vec<PathBuf>,
    parse: Parse<T>,
    current: RwLock<Arc<T>>,
    versions: Mutex<Versions>,
}

/// A digest of the files' content, or of the error that reading them gave.
type Version = Vec<u8>;

struct Versions {
    /// At the last look, with the times at which the files had been written.
    seen: (Version, Vec<Option<SystemTime>>),
    /// The latest looks that each saw something else than the one before.
    busy_looks: u32,
    /// At the last attempt to parse, good or bad.
    tried: Version,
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
    /// taken on the second look that sees it, so that a file is not read in mid-write, or on the
    /// third if the file never rests. After an error the old value stays.
    fn reload(&self, forced: bool) -> Option<Result<(), FileError>>;

    fn paths(&self) -> &[PathBuf];
}

impl<T> Watched<T> {
    /// `parse` gets the content of each path, in order.
    pub fn open(
        paths: Vec<PathBuf>,
        parse: impl Fn(&[Vec<u8>]) -> Result<T, String> + Send + Sync + 'static,
    ) -> Result<Self, FileError> {
        let (contents, version) = read_all(&paths, read_file);
        let value = parse(&contents?).map_err(|reason| FileError::new(&paths, reason))?;
        let seen = (version.clone(), written(&paths));
        let versions = Mutex::new(Versions { seen, busy_looks: 0, tried: version });
        Ok(Self { paths, parse: Box::new(parse), current: RwLock::new(Arc::new(value)), versions })
    }

    pub fn current(&self) -> Arc<T> {
        self.current.read().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

impl<T: Send + Sync> Reload for Watched<T> {
    fn reload(&self, forced: bool) -> Option<Result<(), FileError>> {
        let mut versions = self.versions.lock().unwrap_or_else(PoisonError::into_inner);
        let (mut contents, mut version) = read_all(&self.paths, read_file);
        let seen = (version.clone(), written(&self.paths));
        let is_settled = std::mem::replace(&mut versions.seen, seen) == versions.seen;
        versions.busy_looks = if is_settled { 0 } else { BUSY_LOOKS.min(versions.busy_looks + 1) };
        if versions.busy_looks == BUSY_LOOKS {
            (contents, version) = read_all(&self.paths, read_between_writes);
        } else if !is_settled && !forced {
            return None;
        }
        if !forced && versions.tried == version {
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

fn written(paths: &[PathBuf]) -> Vec<Option<SystemTime>> {
    paths.iter().map(|path| path.metadata().and_then(|facts| facts.modified()).ok()).collect()
}

fn read_all(
    paths: &[PathBuf],
    read: fn(&Path) -> Result<Vec<u8>, FileError>,
) -> (Result<Vec<Vec<u8>>, FileError>, Version) {
    let contents: Result<Vec<_>, _> = paths.iter().map(|path| read(path)).collect();
    let mut version = Context::new(&SHA256);
    match &contents {
        Ok(contents) => contents.iter().for_each(|content| version.update(content)),
        Err(error) => version.update(error.to_string().as_bytes()),
    }
    (contents, version.finish().as_ref().to_vec())
}

/// Reads a file of keys or certificates, which may have up to 16 MiB.
pub fn read_file(path: &Path) -> Result<Vec<u8>, FileError> {
    File::open(path).and_then(|file| read(&file)).map_err(|error| FileError::new(&[path], error))
}

/// A file that is replaced by renames is whole at once, since the open one stays as it was. One
/// that is rewritten in place is empty or partial for much of the time.
fn read_between_writes(path: &Path) -> Result<Vec<u8>, FileError> {
    let steady = |mut file: File| {
        let mut latest = read(&file)?;
        for _ in 0..PAUSES {
            thread::sleep(PAUSE);
            let again = file.rewind().map_or(Ok(Vec::new()), |()| read(&file))?;
            if !again.is_empty() && std::mem::replace(&mut latest, again) == latest {
                break;
            }
        }
        Ok(latest)
    };
    File::open(path).and_then(steady).map_err(|error: io::Error| FileError::new(&[path], error))
}

fn read(file: &File) -> io::Result<Vec<u8>> {
    let mut content = Vec::new();
    if file.take(MAX_FILE_BYTES + 1).read_to_end(&mut content)? as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other("it is over the limit of 16 MiB"));
    }
    Ok(content)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn number(path: &Path) -> Watched<u8> {
        fs::write(path, "1").unwrap();
        let parse = |files: &[Vec<u8>]| {
            String::from_utf8_lossy(&files[0]).parse::<u8>().map_err(|error| error.to_string())
        };
        Watched::open(vec![path.into()], parse).unwrap()
    }

    #[test]
    fn a_file_that_never_rests_is_taken_from_the_third_look_on() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("number");
        let watched = number(&path);
        let change = |value: u8| {
            fs::write(&path, value.to_string()).unwrap();
            watched.reload(false);
            *watched.current()
        };
        assert_eq!([2, 3, 4, 5, 6].map(change), [1, 1, 4, 5, 6]);
    }

    #[test]
    fn a_settled_change_is_taken_and_a_bad_one_is_reported_once() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("number");
        let watched = number(&path);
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
