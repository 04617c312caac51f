//! A spec's files: reading, decoding and following `use`.

use std::io;
use std::path::{Component, Path, PathBuf};

use crate::diagnostic::{Diagnostic, Kind, Report, clipped};
use crate::syntax::number::commas;
use crate::syntax::{Document, Item, parse};

/// The largest spec file. A caller need read only one byte more.
pub const MAX_FILE_BYTES: usize = 256 << 10;

/// The most files in one spec.
const MAX_FILES: usize = 32;

/// Supplies a file's bytes.
pub type Read<'a> = &'a mut dyn FnMut(&Path) -> io::Result<Vec<u8>>;

/// Bytes `start..end` of the decoded text of file number `file`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Span {
    pub file: usize,
    pub start: usize,
    pub end: usize,
}

impl Span {
    /// Whether a cursor at `offset` of the first file touches it.
    pub fn touches(self, offset: usize) -> bool {
        self.file == 0 && (self.start..=self.end).contains(&offset)
    }

    /// From this span's start to `last`'s end.
    pub fn to(self, last: Span) -> Span {
        Span { end: last.end, ..self }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct File {
    pub path: PathBuf,
    pub text: String,
    /// The `use` that first brought it in.
    pub used_at: Option<Span>,
}

/// Every file of a spec. The first is the one that was asked for.
#[derive(Default)]
pub(crate) struct Sources {
    pub files: Vec<File>,
    /// Each file that parsed, after the ones that it uses.
    pub documents: Vec<Document>,
    /// The files whose `use` lines are being followed, outermost first.
    open: Vec<usize>,
}

impl Sources {
    pub fn load(path: &Path, read: Read, report: &Report) -> Sources {
        let mut sources = Sources::default();
        sources.follow(path, None, read, report);
        sources
    }

    fn follow(&mut self, path: &Path, used_at: Option<Span>, read: Read, report: &Report) {
        let error = |kind, title: String| report.add(Diagnostic::new(kind, used_at, title));
        let identity = without_dots(path);
        if let Some(seen) = self.files.iter().position(|file| without_dots(&file.path) == identity)
        {
            if self.open.contains(&seen) {
                let cycle = self.open.iter().skip_while(|&&file| file != seen).chain([&seen]);
                let names: Vec<_> = cycle.map(|&file| self.files[file].name()).collect();
                error(Kind::Cycle, format!("`use` goes round in a cycle: {}", names.join(" → ")));
            }
            return;
        }
        if self.files.len() == MAX_FILES {
            return error(Kind::Limit, format!("a spec may span at most {MAX_FILES} files"));
        }
        let text = match read(path).map_err(|cause| cause.to_string()).and_then(|raw| decode(&raw))
        {
            Ok(text) => text,
            Err(cause) => return report.add(unreadable(path, used_at, &cause)),
        };
        let file = self.files.len();
        let document = parse(file, &text, report);
        self.files.push(File { path: path.into(), text, used_at });
        let Some(document) = document else { return };
        check_version(file, &document, report);
        self.open.push(file);
        for item in &document.items {
            if let Item::Use { path: used, span } = item {
                self.follow(&path.parent().unwrap_or(path).join(used), Some(*span), read, report);
            }
        }
        self.open.pop();
        self.documents.push(document);
    }
}

impl File {
    pub fn name(&self) -> String {
        self.path.display().to_string()
    }
}

pub(crate) fn unreadable(path: &Path, used_at: Option<Span>, cause: &str) -> Diagnostic {
    Diagnostic::new(Kind::File, used_at, format!("cannot read {}: {cause}", path.display()))
}

/// Text with no byte-order mark and with `\n` line ends. PowerShell's `>` writes UTF-16.
pub(crate) fn decode(bytes: &[u8]) -> Result<String, String> {
    if bytes.len() > MAX_FILE_BYTES {
        return Err(format!("a spec may be at most {} bytes", commas(MAX_FILE_BYTES as u64)));
    }
    let text = unicode(bytes)?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

/// UTF-8, or UTF-16 that starts with a byte-order mark.
pub(crate) fn unicode(bytes: &[u8]) -> Result<String, String> {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = bytes.as_chunks();
        let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
        let text = String::from_utf16(&units).ok().filter(|_| odd.is_empty());
        text.ok_or_else(|| "it is not valid UTF-16; save it as UTF-8".to_string())
    };
    match bytes {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        _ => str::from_utf8(bytes).map(String::from).map_err(|error| {
            let line = bytes[..error.valid_up_to()].split(|&byte| byte == b'\n').count();
            format!("line {line} is not UTF-8; save the file as UTF-8")
        }),
    }
}

fn check_version(file: usize, document: &Document, report: &Report) {
    let error = |span, title: String| Diagnostic::new(Kind::Version, span, title);
    match document.items.first() {
        Some(Item::Version { number, .. }) if number == "1" => {}
        Some(Item::Version { number, span }) => report.add(error(
            *span,
            format!("this release reads format 1, not format {}", clipped(number)),
        )),
        first => {
            let start = first.map_or(0, |item| item.span().start);
            let title = "a spec starts with its format version".into();
            report.add(error(Span { file, start, end: start }, title).help("add `plimsoll 1`"));
        }
    }
    for item in document.items.iter().skip(1) {
        if let Item::Version { span, .. } = item {
            report.add(error(*span, "the format version comes once, and first".into()));
        }
    }
}

/// What identifies a file without asking the file system. `MAX_FILES` ends a cycle through links.
fn without_dots(path: &Path) -> Vec<Component<'_>> {
    let mut parts = Vec::new();
    for part in path.components() {
        match (part, parts.last()) {
            (Component::CurDir, _) => {}
            (Component::ParentDir, Some(Component::Normal(_))) => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    parts
}
