//! One file's download: resumed where it stopped, and checked before it gets its name.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Read, Write};
use std::path::Path;
use std::time::Duration;

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use ureq::Body;

use super::cache::make_parent;
use super::client::{Client, RemoteFile};
use super::transport::PAUSES;
use crate::{Error, Result};

const BUFFER_BYTES: usize = 1 << 18;
/// Smaller files arrive before a bar could be read.
const ANNOUNCED_BYTES: u64 = 8 << 20;

/// The caller holds the blob's lock.
pub(super) fn download(client: &Client<'_>, file: &RemoteFile, blob: &Path) -> Result<()> {
    make_parent(blob)?;
    let path = blob.with_added_extension("incomplete");
    let draft = File::options().create(true).append(true).open(&path).map_err(Error::io(&path))?;
    let length = || draft.metadata().map(|facts| facts.len()).map_err(Error::io(&path));

    let bar = progress_bar(file, client.hub.environment.shows_progress());
    let (mut furthest, mut failures) = (length()?, 0);
    while length()? < file.size {
        match append(client.open(file, length()?)?, file, (&draft, &path), &bar) {
            Ok(()) => break,
            Err(Error::Unreachable(_)) if length()? > furthest => {
                (furthest, failures) = (length()?, 0)
            }
            Err(Error::Unreachable(_)) if failures < PAUSES.len() => {
                (client.hub.sleep)(Duration::from_secs(PAUSES[failures]));
                failures += 1;
            }
            Err(error) => return Err(error),
        }
    }
    bar.finish_and_clear();

    if length()? != file.size || !hash_matches(&path, file).map_err(Error::io(&path))? {
        fs::remove_file(&path).map_err(Error::io(&path))?;
        let name = &file.name;
        return Err(Error::Hub(format!(
            "{name} did not arrive with the hub's checksum; try again"
        )));
    }
    draft.sync_all().and_then(|()| fs::rename(&path, blob)).map_err(Error::io(blob))
}

fn append(
    (start, body): (u64, Body),
    file: &RemoteFile,
    (mut draft, path): (&File, &Path),
    bar: &ProgressBar,
) -> Result<()> {
    draft.set_len(start).map_err(Error::io(path))?;
    bar.set_position(start);
    let mut body = bar.wrap_read(body.into_reader().take(file.size - start));
    let mut buffer = vec![0; BUFFER_BYTES];
    let broken =
        |error| Error::Unreachable(format!("the download of {} broke: {error}", file.name));
    loop {
        match body.read(&mut buffer).map_err(broken)? {
            0 => return Ok(()),
            count => draft.write_all(&buffer[..count]).map_err(Error::io(path))?,
        }
    }
}

fn hash_matches(path: &Path, file: &RemoteFile) -> io::Result<bool> {
    let expected = hex::decode(&file.etag).unwrap_or_default();
    let mut context = match expected.len() {
        32 => Context::new(&SHA256),
        20 => {
            let mut git = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
            git.update(format!("blob {}\0", file.size).as_bytes());
            git
        }
        // A mirror's own tag says nothing about the content.
        _ => return Ok(true),
    };
    let (mut content, mut buffer) = (File::open(path)?, vec![0; BUFFER_BYTES]);
    loop {
        match content.read(&mut buffer)? {
            0 => return Ok(context.finish().as_ref() == expected),
            count => context.update(&buffer[..count]),
        }
    }
}

fn progress_bar(file: &RemoteFile, is_wanted: bool) -> ProgressBar {
    if !is_wanted || file.size < ANNOUNCED_BYTES {
        return ProgressBar::hidden();
    }
    if !io::stderr().is_terminal() {
        eprintln!("Downloading {} ({})", file.name, HumanBytes(file.size));
    }
    let template = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}, {eta} left";
    let style = ProgressStyle::with_template(template).expect("the template is well formed");
    ProgressBar::new(file.size).with_style(style).with_message(file.name.clone())
}
