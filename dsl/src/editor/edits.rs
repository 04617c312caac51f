//! The checker's suggestions as replacements in the first file, which leave all else as it is.

use super::blocks;
use crate::diagnostic::{Change, Rewrite};
use crate::source::Span;
use crate::syntax::{Block, Item};

type Edit = (Span, String);

pub(super) fn rewriting(text: &str, span: Span, Rewrite { old, new }: &Rewrite) -> Option<Edit> {
    let written = text.get(span.start..span.end).filter(|_| span.file == 0)?;
    let old = old.as_deref().unwrap_or(written);
    let start = span.start + written.find(old)?;
    Some((Span { start, end: start + old.len(), ..span }, new.clone()))
}

/// A value that `deployment` inherits is overridden, so that its base stays as it is.
pub(super) fn changing(text: &str, deployment: &Block, changes: &[Change]) -> Vec<Edit> {
    let (mut edits, mut own_lines) = (Vec::new(), Vec::new());
    for group in changes.chunk_by(|one, next| one.block == next.block) {
        let Some(kind) = group[0].block else {
            own_lines.extend(replace(deployment, group, &mut edits));
            continue;
        };
        match blocks(&deployment.items).find(|block| block.kind.text == kind) {
            Some(block) => {
                let lines = replace(block, group, &mut edits);
                edits.extend(append(text, block, &lines, 1));
            }
            None => {
                own_lines.push(format!("{kind} {{"));
                own_lines.extend(group.iter().map(|change| format!("  {}", line(change))));
                own_lines.push("}".into());
            }
        }
    }
    edits.extend(append(text, deployment, &own_lines, 0));
    edits
}

/// Replaces the values that `block` has, and gives a line for each of the others.
fn replace(block: &Block, changes: &[Change], edits: &mut Vec<Edit>) -> Vec<String> {
    let mut lines = Vec::new();
    for change in changes {
        let written = block.items.iter().find_map(|item| match item {
            Item::Entry(entry) if entry.key.text == change.key => Some(entry.value.span),
            _ => None,
        });
        match written {
            Some(span) => edits.push((span, change.value.clone())),
            None => lines.push(line(change)),
        }
    }
    lines
}

fn line(change: &Change) -> String {
    format!("{} = {}", change.key, change.value)
}

/// Puts `lines` last in `block`, which lies inside `depth` others.
fn append(text: &str, block: &Block, lines: &[String], depth: usize) -> Option<Edit> {
    let (indent, end) = ("  ".repeat(depth), block.body.end - 1);
    let start = text[..end].trim_end().len();
    let added: String = lines.iter().map(|line| format!("\n{indent}  {line}")).collect();
    (!lines.is_empty()).then(|| (Span { start, end, ..block.body }, format!("{added}\n{indent}")))
}
