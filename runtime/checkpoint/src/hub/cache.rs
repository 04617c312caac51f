//! The layout that every Hugging Face tool shares: blobs named by content, and a folder of links
//! for each commit. Nothing gets its final name until it is whole.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{io, process};

use super::is_commit;
use crate::{Error, Result};

/// One model's part of the cache.
pub(super) struct Repo {
    root: PathBuf,
    locks: PathBuf,
}

impl Repo {
    pub(super) fn new(cache: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self { root: cache.join(&name), locks: cache.join(".locks").join(name) }
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    pub(super) fn blob(&self, etag: &str) -> PathBuf {
        self.root.join("blobs").join(etag)
    }

    pub(super) fn reference(&self, name: &str) -> Option<String> {
        let text = fs::read_to_string(self.root.join("refs").join(name)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    pub(super) fn set_reference(&self, name: &str, commit: &str) -> Result<()> {
        if self.reference(name).is_some_and(|known| known == commit) {
            return Ok(());
        }
        replace(&self.root.join("refs").join(name), |draft| fs::write(draft, commit))
    }

    pub(super) fn is_absent(&self, commit: &str, name: &str) -> bool {
        self.absence(commit, name).exists()
    }

    /// The mark only saves a request, so a read-only cache may go without.
    pub(super) fn mark_absent(&self, commit: &str, name: &str) {
        let path = self.absence(commit, name);
        let _ = make_parent(&path).map(|()| File::create(&path));
    }

    /// Excludes other downloaders of this blob until the file is dropped, or this process dies.
    pub(super) fn lock(&self, etag: &str) -> Result<File> {
        let path = self.locks.join(format!("{etag}.lock"));
        make_parent(&path)?;
        let file =
            File::options().create(true).append(true).open(&path).map_err(Error::io(&path))?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            eprintln!("Waiting for another process that is downloading the same file");
        }
        file.lock().map_err(Error::io(&path))?;
        Ok(file)
    }

    pub(super) fn link(&self, etag: &str, commit: &str, name: &str) -> Result<()> {
        let blob = format!("{}../../blobs/{etag}", "../".repeat(name.matches('/').count()));
        replace(&self.snapshot(commit).join(name), |draft| symlink(blob, draft))
    }

    fn absence(&self, commit: &str, name: &str) -> PathBuf {
        self.root.join(".no_exist").join(commit).join(name)
    }
}

/// False if `to` is already a copy of `from`; an error if it is anything else.
pub(super) fn needs_copy(from: &Path, to: &Path) -> Result<bool> {
    let hash = |path| {
        let file = File::open(path);
        let hash = file.and_then(|file| Ok(blake3::Hasher::new().update_reader(file)?.finalize()));
        hash.map_err(Error::io(path))
    };
    if !to.exists() {
        return Ok(true);
    }
    if hash(from)? == hash(to)? {
        return Ok(false);
    }
    Err(Error::Hub(format!("{} exists and differs from the checkpoint's file", to.display())))
}

pub(super) fn copy(from: &Path, to: &Path) -> Result<()> {
    replace(to, |draft| fs::copy(from, draft).and_then(|_| File::open(draft)?.sync_all()))
}

pub(super) fn make_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), |dir| fs::create_dir_all(dir).map_err(Error::io(dir)))
}

/// Makes a file under a passing name, then renames it into place.
fn replace(path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
    make_parent(path)?;
    let draft = path.with_added_extension(format!("{}.incomplete", process::id()));
    let _ = fs::remove_file(&draft);
    make(&draft).and_then(|()| fs::rename(&draft, path)).map_err(|error| {
        let _ = fs::remove_file(&draft);
        Error::io(path)(error)
    })
}
