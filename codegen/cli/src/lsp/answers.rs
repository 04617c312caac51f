//! The checker's answers in the protocol's types.

use lsp_types::*;
use plimsoll_codegen::{measure, typical_load};
use plimsoll_dsl::editor::{self, Completion, Finding, Related, Word};

use super::documents::{Documents, path_of, uri_of};

pub(super) fn diagnostics(documents: &Documents, uri: &Uri) -> Vec<Diagnostic> {
    documents.analyse(uri).findings().iter().map(|found| diagnostic(found, uri)).collect()
}

fn diagnostic(found: &Finding, uri: &Uri) -> Diagnostic {
    let related = |other: &Related| {
        let uri = other.path.as_deref().map_or(Some(uri.clone()), uri_of)?;
        let location = Location { uri, range: range(&other.range) };
        Some(DiagnosticRelatedInformation { location, message: other.label.clone() })
    };
    Diagnostic {
        range: range(&found.range),
        severity: Some(match found.is_error {
            true => DiagnosticSeverity::ERROR,
            false => DiagnosticSeverity::WARNING,
        }),
        code: Some(NumberOrString::String(found.code.into())),
        source: Some("plimsoll".into()),
        message: found.message.clone(),
        related_information: Some(found.related.iter().filter_map(related).collect()),
        ..Diagnostic::default()
    }
}

/// The fixes of every finding that points at one of the chosen lines.
pub(super) fn actions(
    documents: &Documents,
    asked: CodeActionParams,
) -> Option<CodeActionResponse> {
    let (uri, Range { start, end }) = (asked.text_document.uri, asked.range);
    let is_chosen =
        |place: &editor::Range| place.start.line <= end.line && start.line <= place.end.line;
    let mut actions = Vec::new();
    for found in documents.analyse(&uri).findings() {
        let mut related = found.related.iter().filter(|other| other.path.is_none());
        if !is_chosen(&found.range) && !related.any(|other| is_chosen(&other.range)) {
            continue;
        }
        for fix in &found.fixes {
            let edits = fix.edits.iter().map(|(at, text)| TextEdit::new(range(at), text.clone()));
            actions.push(CodeActionOrCommand::CodeAction(CodeAction {
                title: fix.title.clone(),
                kind: Some(CodeActionKind::QUICKFIX),
                diagnostics: Some(vec![diagnostic(&found, &uri)]),
                edit: Some(WorkspaceEdit::new([(uri.clone(), edits.collect())].into())),
                ..CodeAction::default()
            }));
        }
    }
    Some(actions)
}

pub(super) fn completions(
    documents: &Documents,
    asked: CompletionParams,
) -> Option<CompletionResponse> {
    let TextDocumentPositionParams { text_document, position: at } = asked.text_document_position;
    let mut read = |path: &_| documents.read(path);
    let found = editor::complete(&path_of(&text_document.uri), &mut read, measure, position(at));
    let item = |(index, found): (usize, Completion)| CompletionItem {
        kind: Some(match found.kind {
            Word::Key => CompletionItemKind::PROPERTY,
            Word::Block => CompletionItemKind::STRUCT,
            Word::Value => CompletionItemKind::ENUM_MEMBER,
            Word::Unit => CompletionItemKind::UNIT,
        }),
        label: found.word,
        sort_text: Some(format!("{index:04}")),
        text_edit: Some(TextEdit::new(range(&found.range), found.text).into()),
        ..CompletionItem::default()
    };
    Some(CompletionResponse::Array(found.into_iter().enumerate().map(item).collect()))
}

pub(super) fn hover(documents: &Documents, asked: HoverParams) -> Option<Hover> {
    let at = asked.text_document_position_params;
    let table =
        documents.analyse(&at.text_document.uri).hover(position(at.position), typical_load)?;
    let content = MarkupContent { kind: MarkupKind::Markdown, value: format!("```\n{table}```") };
    Some(Hover { contents: HoverContents::Markup(content), range: None })
}

/// A file that does not parse is left alone. Its diagnostics say why.
pub(super) fn formatting(
    documents: &Documents,
    asked: DocumentFormattingParams,
) -> Option<Vec<TextEdit>> {
    let uri = &asked.text_document.uri;
    let text = documents.text(uri)?.replace("\r\n", "\n").replace('\r', "\n");
    let tidy = plimsoll_dsl::format(&path_of(uri), text.as_bytes()).ok()?;
    let whole = editor::Position::default()..editor::Position::at(&text, text.len());
    let is_better = tidy != text && tidy.len() <= plimsoll_dsl::MAX_FILE_BYTES;
    Some(Vec::from_iter(is_better.then(|| TextEdit::new(range(&whole), tidy))))
}

fn position(Position { line, character }: Position) -> editor::Position {
    editor::Position { line, column: character }
}

fn range(place: &editor::Range) -> Range {
    let position = |editor::Position { line, column }| Position::new(line, column);
    Range::new(position(place.start), position(place.end))
}
