//! Notices a file that changes between the start of a load and its end.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::SystemTime;

use crate::{Error, Result};

/// What was at a path, if anything. Take it before the file is read.
pub(crate) struct Stamp {
    path: PathBuf,
    /// Its inode, its length and the time of its last write.
    facts: Option<(u64, u64, Option<SystemTime>)>,
}

impl Stamp {
    pub(crate) fn of(path: PathBuf) -> Self {
        let facts = path.metadata().ok().map(|it| (it.ino(), it.len(), it.modified().ok()));
        Self { path, facts }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let now = Self::of(self.path.clone());
        if now.facts == self.facts { Ok(()) } else { Err(Error::Changed(now.path)) }
    }
}
