//! What an editor asks about a spec. No key or word of the language is listed here: the checker
//! says what it accepts.

mod complete;
mod edits;
mod position;

use std::path::{Path, PathBuf};

pub(crate) use complete::Cursor;
pub use complete::{Completion, Word, complete};
pub use position::{Position, Range};

use crate::diagnostic::Diagnostic;
use crate::load::Load;
use crate::plan::{Measure, Plan};
use crate::source::{Read, Sources, Span};
use crate::syntax::{Block, Item, Label};
use crate::{Examined, report, with_definitions};

/// An error or a warning.
pub struct Finding {
    pub is_error: bool,
    pub code: &'static str,
    /// With its notes and help, a line each.
    pub message: String,
    /// In the spec's own file. For a mistake in another, this is the `use` that leads there.
    pub range: Range,
    pub related: Vec<Related>,
    /// Alternatives.
    pub fixes: Vec<Fix>,
}

/// Another place that a finding is about.
pub struct Related {
    /// `None` for the spec's own file.
    pub path: Option<PathBuf>,
    pub range: Range,
    pub label: String,
}

pub struct Fix {
    pub title: String,
    /// Replacements in the spec's own file. They do not overlap.
    pub edits: Vec<(Range, String)>,
}

/// A checked spec, with its text.
pub struct Analysis {
    sources: Sources,
    examined: Examined<Plan>,
}

impl Analysis {
    pub fn new(path: &Path, read: Read, measure: Measure) -> Analysis {
        let (examined, sources) =
            with_definitions(path, read, |definitions, report| definitions.plans(measure, report));
        Analysis { sources, examined }
    }

    pub fn findings(&self) -> Vec<Finding> {
        let Examined { errors, warnings, .. } = &self.examined;
        let lists = [(errors, true), (warnings, false)].into_iter();
        lists
            .flat_map(|(found, is_error)| {
                let list = found.iter().flat_map(|found| &found.list);
                list.map(move |found| self.finding(found, is_error))
            })
            .collect()
    }

    /// The plan of the deployment at `position`, or the budget of the worker there.
    pub fn hover(&self, position: Position, load: impl Fn(&Plan) -> Load) -> Option<String> {
        let offset = position.offset(&self.sources.files.first()?.text);
        let is_here = |block: &&Block| block.head.to(block.body).touches(offset);
        let deployment = self.definitions().find(is_here)?;
        let plan = self.examined.checked.iter().find(|plan| {
            deployment.kind.text == "deployment"
                && matches!(deployment.labels.first(), Some(Label::Name(name)) if name.text == plan.name)
        })?;
        let inner = blocks(&deployment.items).find(is_here);
        let mut roles = plan.workers.iter().map(|worker| worker.role);
        let role = inner.and_then(|block| roles.find(|role| role.name() == block.kind.text));
        Some(report::excerpt(plan, &load(plan), role, role.is_some()))
    }

    fn definitions(&self) -> impl Iterator<Item = &Block> {
        self.sources.documents.iter().flat_map(|document| blocks(&document.items))
    }

    fn range(&self, span: Span) -> Range {
        let text = &self.sources.files[span.file].text;
        Position::at(text, span.start)..Position::at(text, span.end)
    }

    fn finding(&self, found: &Diagnostic, is_error: bool) -> Finding {
        let files = &self.sources.files;
        let own = std::iter::successors(found.span, |span| files[span.file].used_at).last();
        let elsewhere = found.span.filter(|span| span.file != 0).map(|span| (span, &found.title));
        let others = found.others.iter().map(|(span, label)| (*span, label));
        let related = elsewhere.into_iter().chain(others).map(|(span, label)| Related {
            path: (span.file != 0).then(|| files[span.file].path.clone()),
            range: self.range(span),
            label: label.clone(),
        });
        let notes = found.notes.iter().map(|note| format!("\nnote: {note}"));
        let helps = found.helps().map(|help| format!("\nhelp: {help}"));
        Finding {
            is_error,
            code: found.kind.code(),
            message: [found.title.clone()].into_iter().chain(notes).chain(helps).collect(),
            range: own.map(|span| self.range(span)).unwrap_or_default(),
            related: related.collect(),
            fixes: self.fixes(found),
        }
    }

    fn fixes(&self, found: &Diagnostic) -> Vec<Fix> {
        let Some(file) = self.sources.files.first() else { return Vec::new() };
        let deployment = self.definitions().find(|block| Some(block.head) == found.deployment);
        let changed = found.fixes.iter().filter_map(|changes| {
            let words: Vec<_> = changes.iter().map(ToString::to_string).collect();
            Some((words.join(" and "), edits::changing(&file.text, deployment?, changes)))
        });
        let rewritten = found.rewrites.iter().filter_map(|rewrite| {
            let edit = edits::rewriting(&file.text, found.span?, rewrite)?;
            Some((format!("`{}`", rewrite.new), vec![edit]))
        });
        let fix = |(what, edits): (String, Vec<(Span, String)>)| Fix {
            title: format!("Write {what}"),
            edits: edits.into_iter().map(|(span, text)| (self.range(span), text)).collect(),
        };
        changed.chain(rewritten).map(fix).collect()
    }
}

fn blocks(items: &[Item]) -> impl Iterator<Item = &Block> {
    items.iter().filter_map(|item| if let Item::Block(block) = item { Some(block) } else { None })
}
