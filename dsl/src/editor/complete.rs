//! Completion. The word at the cursor is replaced by one that means nothing, and the checker says
//! what it looked for there.

use std::cell::RefCell;
use std::path::Path;

use super::{Position, Range};
use crate::check::Definitions;
use crate::diagnostic::Report;
use crate::plan::Measure;
use crate::source::{Read, Sources, Span, decode};
use crate::syntax::closers;

/// It parses as a name or a unit, and is near none that exists.
const PLACEHOLDER: &str = "qqqqqqqq";

/// What a word would be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Word {
    Key,
    Block,
    Value,
    Unit,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Completion {
    pub kind: Word,
    pub word: String,
    /// The word being typed, which `text` replaces.
    pub range: Range,
    pub text: String,
}

/// The placeholder's place, and what has been offered for it.
pub(crate) struct Cursor {
    pub span: Span,
    offers: RefCell<Vec<(Word, String)>>,
}

impl Cursor {
    pub fn offer(&self, kind: Word, words: &[&str]) {
        let mut offers = self.offers.borrow_mut();
        for word in words.iter().filter(|word| !word.is_empty()) {
            if !offers.iter().any(|(_, known)| known == word) {
                offers.push((kind, word.to_string()));
            }
        }
    }
}

/// What may be written at `position`, in the order in which the checker asks for it.
pub fn complete(path: &Path, read: Read, measure: Measure, position: Position) -> Vec<Completion> {
    let Some(text) = read(path).ok().and_then(|bytes| decode(&bytes).ok()) else {
        return Vec::new();
    };
    let is_in_name = |found: char| found.is_ascii_alphanumeric() || "_-.".contains(found);
    let (before, after) = text.split_at(position.offset(&text));
    let typed = &before[before.trim_end_matches(is_in_name).len()..];
    // A name starts with no digit, so in `8tok` only the unit is being typed.
    let typed = typed.trim_start_matches(|found: char| !found.is_ascii_alphabetic());
    let (before, after) =
        (&before[..before.len() - typed.len()], after.trim_start_matches(is_in_name));
    let range = Position::at(&text, before.len())..Position::at(&text, text.len() - after.len());

    // With a bracket still open, the rest of the file cannot be read.
    let closed = format!("\n{}", closers(before));
    let drafts = [("", after), (" = 0", after), ("", &closed), (" = 0", &closed), (" {}", &closed)];
    let mut attempts = drafts.iter().map(|(filler, rest)| {
        offers(path, read, measure, &format!("{before}{PLACEHOLDER}{filler}{rest}"), before.len())
    });
    let has_equals = after.trim_start_matches([' ', '\t']).starts_with('=');
    let completion = |(kind, word): (Word, String)| Completion {
        kind,
        range: range.clone(),
        text: if kind == Word::Key && !has_equals { format!("{word} = ") } else { word.clone() },
        word,
    };
    attempts.find(|found| !found.is_empty()).into_iter().flatten().map(completion).collect()
}

/// Checks `draft` in place of the file at `path`. Its placeholder is at `start`.
fn offers(
    path: &Path,
    read: Read,
    measure: Measure,
    draft: &str,
    start: usize,
) -> Vec<(Word, String)> {
    let span = Span { file: 0, start, end: start + PLACEHOLDER.len() };
    let report = Report::with_cursor(Cursor { span, offers: RefCell::default() });
    let mut read = |file: &Path| if file == path { Ok(draft.into()) } else { read(file) };
    let sources = Sources::load(path, &mut read, &report);
    Definitions::gather(&sources.documents, &report).plans(measure, &report);
    report.cursor.map(|cursor| cursor.offers.take()).unwrap_or_default()
}
