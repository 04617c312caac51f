//! Where records go: a stream, or whichever file is at a path.

use std::fs::{self, File, Metadata};
use std::io::{self, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{self, Path, PathBuf};
use std::sync::Arc;

use crate::lines::Lines;

/// Any call may block. The defaults are those of a stream.
pub(super) trait Destination {
    /// Writes all of a line, or fails.
    fn write(&mut self, line: &[u8]) -> io::Result<()>;

    /// Makes sure that the next line goes where it should, and counts the earlier ones that are
    /// no longer where they went.
    fn follow(&mut self) -> (u64, io::Result<()>) {
        (0, Ok(()))
    }

    /// Whether only a restart can cure this error.
    fn is_final(&self, _: &io::Error) -> bool {
        false
    }

    /// Stops following the path, if the file that left it still exists, and says whether it did.
    fn settle_for_the_moved_file(&mut self) -> bool {
        false
    }

    /// What must be synced for the lines to last.
    fn file(&self) -> Option<Arc<File>> {
        None
    }
}

/// An audit log that is open, and not yet being written.
pub struct Opened {
    lines: Lines<Arc<File>>,
    /// Set for a regular file, which can be rotated.
    path: Option<PathBuf>,
    follows: bool,
    /// The file's folder at start-up, to which a sandbox is bound.
    folder: Option<(u64, u64)>,
    /// The records that this process has put in the open file, and the last with its offset.
    records: u64,
    last: (u64, Vec<u8>),
}

impl Opened {
    pub(super) fn new(path: &Path) -> io::Result<Self> {
        let is_stdout = path == Path::new("-");
        // `/dev/stdout` may lead to a regular file, which is not ours to make again.
        let is_device = path.starts_with("/dev") && !path.starts_with("/dev/shm");
        let follows = !is_stdout && !is_device && (path.is_file() || !path.exists());
        let file = match follows {
            true => open_file(path)?,
            false if is_stdout => io::stdout().as_fd().try_clone_to_owned()?.into(),
            false => File::options().append(true).open(path)?,
        };
        Ok(Self {
            lines: Lines::new(Arc::new(file)),
            path: follows.then(|| path.to_owned()),
            follows,
            folder: folder(path),
            records: 0,
            last: Default::default(),
        })
    }

    /// The file that may have to be created again.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// Whether the open file still has a name, and the last record where it was written.
    fn is_intact(&self, facts: &Metadata) -> bool {
        let (at, line) = &self.last;
        let mut found = vec![0; line.len()];
        facts.nlink() > 0 && self.lines.out.read_exact_at(&mut found, *at).is_ok() && found == *line
    }

    fn is_at_its_path(&self, facts: &Metadata) -> bool {
        let there = self.path.as_ref().and_then(|path| fs::metadata(path).ok());
        there.as_ref().map(identity) == Some(identity(facts))
    }
}

impl Destination for Opened {
    fn write(&mut self, line: &[u8]) -> io::Result<()> {
        self.lines.write(line)?;
        let start =
            self.lines.out.stream_position().map(|end| end.saturating_sub(line.len() as u64));
        self.records += 1;
        self.last = start.map(|start| (start, line.to_vec())).unwrap_or_default();
        Ok(())
    }

    fn follow(&mut self) -> (u64, io::Result<()>) {
        let Some(path) = self.path.as_ref().filter(|_| self.follows) else { return (0, Ok(())) };
        // In this order, or a file that was deleted between the two looks would pass for a moved one.
        let is_there = self.lines.out.metadata().is_ok_and(|facts| self.is_at_its_path(&facts));
        let is_intact = self.lines.out.metadata().is_ok_and(|facts| self.is_intact(&facts));
        if is_there && is_intact {
            return (0, Ok(()));
        }
        let removed = if is_intact { 0 } else { std::mem::take(&mut self.records) };
        let reopened = open_file(path).map(|file| {
            tracing::info!("the audit log's file was changed, and has been opened again");
            (self.lines, self.records) = (Lines::new(Arc::new(file)), 0);
            self.last = Default::default();
        });
        (removed, reopened)
    }

    fn is_final(&self, error: &io::Error) -> bool {
        let now = || self.path.as_deref().and_then(folder);
        error.kind() == io::ErrorKind::PermissionDenied
            && now().is_some_and(|now| Some(now) != self.folder)
    }

    fn settle_for_the_moved_file(&mut self) -> bool {
        let is_moved = |facts| self.is_intact(&facts) && !self.is_at_its_path(&facts);
        let settles = self.follows && self.lines.out.metadata().is_ok_and(is_moved);
        self.follows &= !settles;
        settles
    }

    fn file(&self) -> Option<Arc<File>> {
        self.path.as_ref().map(|_| self.lines.out.clone())
    }
}

fn identity(facts: &Metadata) -> (u64, u64) {
    (facts.dev(), facts.ino())
}

fn folder(file: &Path) -> Option<(u64, u64)> {
    let file = file.canonicalize().or_else(|_| path::absolute(file)).ok()?;
    fs::metadata(file.parent()?).ok().as_ref().map(identity)
}

/// Opens for appending, and ends a line that a power failure or a cut left open.
pub(super) fn open_file(path: &Path) -> io::Result<File> {
    let mut file = File::options().create(true).read(true).append(true).mode(0o640).open(path)?;
    let (facts, mut last) = (file.metadata()?, *b"\n");
    if !facts.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    if let Some(at) = facts.len().checked_sub(1) {
        file.read_exact_at(&mut last, at)?;
    }
    if last != *b"\n" {
        file.write_all(b"\n")?;
    }
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_deleted_during_a_look_is_not_taken_for_a_moved_one() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("log");
        let mut opened = Opened::new(&path).unwrap();
        for round in 0..200 {
            opened.write(b"{}\n").unwrap();
            let mut removed = 0;
            std::thread::scope(|scope| {
                let deleting = scope.spawn(|| fs::remove_file(&path).unwrap());
                while !deleting.is_finished() {
                    removed += opened.follow().0;
                }
            });
            assert_eq!(removed + opened.follow().0, 1, "round {round}");
        }
    }
}
