//! Errors: collecting them, and showing them to people and to programs.

use std::cell::{Cell, RefCell};
use std::fmt;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use serde_json::{Value, json};

use crate::plan::Role;
use crate::source::{File, Span};

/// The most errors that are shown.
const MAX_ERRORS: usize = 100;

macro_rules! kinds {
    ($($kind:ident $code:literal)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Kind { $($kind),* }

        impl Kind {
            #[cfg(test)]
            pub const ALL: &[Kind] = &[$(Kind::$kind),*];

            /// The stable name that JSON and the documentation give this kind of error.
            pub fn code(self) -> &'static str {
                match self { $(Kind::$kind => $code),* }
            }
        }
    };
}

kinds! {
    File "file"
    Syntax "syntax"
    Version "version"
    Limit "limit"
    Cycle "cycle"
    Unknown "unknown"
    Missing "missing"
    Duplicate "duplicate"
    Number "number"
    Unit "unit"
    Value "value"
    Conflict "conflict"
    PartialPage "partial-page"
    PoolTooSmall "pool-too-small"
    ShareTooSmall "share-too-small"
    BeyondPositions "beyond-positions"
    IndexOverflow "index-overflow"
    OutOfMemory "out-of-memory"
}

/// One key of a deployment, and the value to give it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Change {
    /// `tenant` or a worker's role; `None` for the deployment itself.
    pub block: Option<&'static str>,
    pub key: &'static str,
    pub value: String,
}

impl Change {
    pub fn in_worker(role: Role, key: &'static str, value: String) -> Change {
        Change { block: Some(role.name()), key, value }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "`{} = {}`", self.key, self.value)?;
        self.block.map_or(Ok(()), |block| write!(out, " in `{block}`"))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Diagnostic {
    pub kind: Kind,
    pub title: String,
    span: Option<Span>,
    label: Option<String>,
    others: Vec<(Span, String)>,
    notes: Vec<String>,
    help: Option<String>,
    /// Alternatives. With all the changes of any one, the worker at fault meets every rule.
    pub fixes: Vec<Vec<Change>>,
}

impl Diagnostic {
    pub fn new(kind: Kind, span: impl Into<Option<Span>>, title: impl Into<String>) -> Diagnostic {
        Diagnostic {
            kind,
            title: title.into(),
            span: span.into(),
            label: None,
            others: Vec::new(),
            notes: Vec::new(),
            help: None,
            fixes: Vec::new(),
        }
    }

    pub fn label(self, label: impl Into<String>) -> Diagnostic {
        Diagnostic { label: Some(label.into()), ..self }
    }

    /// Points at a second place, if there is one.
    pub fn also(mut self, span: impl Into<Option<Span>>, label: impl Into<String>) -> Diagnostic {
        self.others.extend(span.into().map(|span| (span, label.into())));
        self
    }

    pub fn note(mut self, note: impl Into<String>) -> Diagnostic {
        self.notes.push(note.into());
        self
    }

    pub fn help(self, help: impl Into<String>) -> Diagnostic {
        Diagnostic { help: Some(help.into()), ..self }
    }

    /// Suggests the one of `known` that `written` probably means, or else lists them.
    pub fn suggest(self, written: &str, known: &[&str]) -> Diagnostic {
        match closest(written, known) {
            Some(meant) => self.help(format!("did you mean `{meant}`?")),
            None if known.is_empty() => self,
            None => self.help(format!("expected {}", alternatives(known))),
        }
    }

    fn helps(&self) -> impl Iterator<Item = String> {
        let fixes = self.fixes.iter().enumerate().map(|(index, changes)| {
            let changes: Vec<_> = changes.iter().map(Change::to_string).collect();
            format!("{} with {}", if index == 0 { "it fits" } else { "or" }, changes.join(" and "))
        });
        self.help.clone().into_iter().chain(fixes)
    }
}

/// Collects errors. A checking function that returns `None` has added one.
#[derive(Default)]
pub(crate) struct Report {
    errors: RefCell<Vec<Diagnostic>>,
    overflowed: Cell<bool>,
}

impl Report {
    /// Adds an error, unless it is known: deployments that extend one base repeat its mistakes.
    pub fn add(&self, error: Diagnostic) {
        let mut errors = self.errors.borrow_mut();
        if errors.iter().any(|known| known.span == error.span && known.title == error.title) {
            return;
        }
        if errors.len() == MAX_ERRORS {
            return self.overflowed.set(true);
        }
        errors.push(error);
    }

    pub fn fail<T>(&self, error: Diagnostic) -> Option<T> {
        self.add(error);
        None
    }

    /// Adds `error()` unless `holds`.
    pub fn ensure(&self, holds: bool, error: impl FnOnce() -> Diagnostic) -> Option<()> {
        if holds { Some(()) } else { self.fail(error()) }
    }

    pub fn is_empty(&self) -> bool {
        self.errors.borrow().is_empty()
    }

    pub fn finish(self, files: Vec<File>) -> Diagnostics {
        let mut errors = self.errors.into_inner();
        errors.sort_by_key(|error| error.span);
        Diagnostics { errors, files, overflowed: self.overflowed.get() }
    }
}

/// Every error in a spec. `Display` shows them with their lines, without colour.
#[derive(Clone)]
pub struct Diagnostics {
    pub(crate) errors: Vec<Diagnostic>,
    files: Vec<File>,
    overflowed: bool,
}

impl Diagnostics {
    /// The number of errors.
    pub fn count(&self) -> usize {
        self.errors.len()
    }

    /// As `Display`, with ANSI colours.
    pub fn coloured(&self) -> String {
        self.render(&Renderer::styled())
    }

    /// An array with one object for each error.
    pub fn json(&self) -> Value {
        let error = |error: &Diagnostic| {
            let file = error.span.map(|span| &self.files[span.file]);
            let before = error.span.zip(file).map(|(span, file)| &file.text[..span.start]);
            let line = before.and_then(|before| before.rsplit('\n').next());
            let change = |Change { block, key, value }: &Change| json!({ "block": block, "key": key, "value": value });
            let fixes = error.fixes.iter().map(|changes| changes.iter().map(change).collect());
            json!({
                "code": error.kind.code(),
                "message": error.title,
                "file": file.map(File::name),
                "line": before.map(|before| before.split('\n').count()),
                "column": line.map(|line| line.chars().count() + 1),
                "notes": error.notes,
                "help": error.help,
                "fixes": fixes.collect::<Vec<Value>>(),
                "rendered": Renderer::plain().render(&[self.group(error)]),
            })
        };
        self.errors.iter().map(error).collect()
    }

    fn render(&self, renderer: &Renderer) -> String {
        let mut parts: Vec<_> =
            self.errors.iter().map(|error| renderer.render(&[self.group(error)])).collect();
        if self.overflowed {
            parts.push(format!("There are more errors than these {MAX_ERRORS}."));
        }
        parts.join("\n\n")
    }

    fn group<'a>(&'a self, error: &'a Diagnostic) -> Group<'a> {
        let primary =
            error.span.map(|span| (span, AnnotationKind::Primary, error.label.as_deref()));
        let others = error.others.iter();
        let others = others.map(|(span, label)| (*span, AnnotationKind::Context, Some(&**label)));
        let marks: Vec<_> = primary.into_iter().chain(others).collect();
        let snippets = marks.chunk_by(|left, right| left.0.file == right.0.file).map(|marks| {
            let file = &self.files[marks[0].0.file];
            let marks = marks.iter();
            Snippet::source(&file.text).path(file.name()).annotations(
                marks.map(|(span, kind, label)| kind.span(span.start..span.end).label(*label)),
            )
        });
        Group::with_title(Level::ERROR.primary_title(&error.title))
            .elements(snippets)
            .elements(error.notes.iter().map(|note| Level::NOTE.message(note)))
            .elements(error.helps().map(|help| Level::HELP.message(help)))
    }
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.render(&Renderer::plain()))
    }
}

impl fmt::Debug for Diagnostics {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "\n{self}")
    }
}

impl std::error::Error for Diagnostics {}

/// The one of `known` that `written` is a slip for, if any is near.
pub(crate) fn closest<'a>(written: &str, known: &[&'a str]) -> Option<&'a str> {
    let written = clipped(written).to_lowercase();
    let distance = |word: &str| strsim::damerau_levenshtein(&written, &word.to_lowercase());
    let is_near = |word: &&str| {
        distance(word) <= word.len().div_ceil(4)
            || (written.len().min(word.len()) >= 4
                && (written.contains(word) || word.contains(&written)))
    };
    known.iter().copied().filter(is_near).min_by_key(|word| distance(word))
}

/// "`a`, `b` or `c`".
pub(crate) fn alternatives(words: &[&str]) -> String {
    match words {
        [most @ .., last] if !most.is_empty() => format!("`{}` or `{last}`", most.join("`, `")),
        _ => format!("`{}`", words.concat()),
    }
}

/// `text`, cut to a length that a message can quote.
pub(crate) fn clipped(text: &str) -> String {
    match text.char_indices().nth(64) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}
