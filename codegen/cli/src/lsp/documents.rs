//! The editor's open files, which stand in for those on disk, and their addresses.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use lsp_types::Uri;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use plimsoll_dsl::editor::Analysis;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

struct Document {
    uri: Uri,
    version: i32,
    text: String,
}

#[derive(Default)]
pub(super) struct Documents(Vec<Document>);

impl Documents {
    pub fn set(&mut self, uri: Uri, version: i32, text: String) {
        self.close(&uri);
        self.0.push(Document { uri, version, text });
    }

    pub fn close(&mut self, uri: &Uri) {
        self.0.retain(|document| document.uri != *uri);
    }

    /// The last to change comes first.
    pub fn versions(&self) -> impl Iterator<Item = (&Uri, i32)> {
        self.0.iter().rev().map(|document| (&document.uri, document.version))
    }

    pub fn text(&self, uri: &Uri) -> Option<&str> {
        self.0.iter().find(|document| document.uri == *uri).map(|document| &*document.text)
    }

    pub fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        let exact = self.0.iter().find(|document| path_of(&document.uri) == path);
        let wanted = resolved(path);
        match exact.or_else(|| self.0.iter().find(|open| resolved(&path_of(&open.uri)) == wanted)) {
            Some(document) => Ok(document.text.clone().into()),
            None => plimsoll_codegen::read(path),
        }
    }

    pub fn analyse(&self, uri: &Uri) -> Analysis {
        Analysis::new(&path_of(uri), &mut |path| self.read(path), plimsoll_codegen::measure)
    }
}

fn resolved(path: &Path) -> PathBuf {
    fs::canonicalize(path).unwrap_or_else(|_| path.into())
}

/// A document that is no file, such as an unsaved one, is known by its whole address.
pub(super) fn path_of(uri: &Uri) -> PathBuf {
    if !uri.scheme().is_some_and(|scheme| scheme.eq_lowercase("file")) {
        return uri.as_str().into();
    }
    OsString::from_vec(percent_decode_str(uri.path().as_str()).collect()).into()
}

pub(super) fn uri_of(path: &Path) -> Option<Uri> {
    format!("file://{}", percent_encode(resolved(path).as_os_str().as_bytes(), ESCAPED))
        .parse()
        .ok()
}
