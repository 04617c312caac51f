//! `plimsoll lsp`: the protocol's loop. `plimsoll_dsl::editor` has the answers.

mod answers;
mod documents;

use std::time::Duration;

use anyhow::{Result, bail};
use lsp_server::{Connection, ErrorCode, Message, Notification, Request, Response};
use lsp_types::notification::{self, Notification as _, PublishDiagnostics};
use lsp_types::request::{self, Request as _};
use lsp_types::{PublishDiagnosticsParams, Uri};
use serde_json::{from_value, json};

use self::documents::Documents;

/// Specs are checked once changes have stopped for this long.
const PAUSE: Duration = Duration::from_millis(50);

pub fn run() -> Result<()> {
    let (connection, threads) = Connection::stdio();
    connection.initialize(json!({
        "textDocumentSync": { "openClose": true, "change": lsp_types::TextDocumentSyncKind::FULL, "save": true },
        "codeActionProvider": { "codeActionKinds": [lsp_types::CodeActionKind::QUICKFIX] },
        "completionProvider": { "triggerCharacters": ["(", "["] },
        "hoverProvider": true,
        "documentFormattingProvider": true,
    }))?;
    let was_shut_down = serve(&connection)?;
    drop(connection);
    threads.join()?;
    if !was_shut_down {
        bail!("the editor left without a `shutdown` request");
    }
    Ok(())
}

fn serve(connection: &Connection) -> Result<bool> {
    let (mut documents, mut has_changed) = (Documents::default(), false);
    let publish = |uri: Uri, diagnostics, version| -> Result<()> {
        let all = PublishDiagnosticsParams { uri, diagnostics, version };
        let news = Notification::new(PublishDiagnostics::METHOD.into(), all);
        Ok(connection.sender.send(news.into())?)
    };
    loop {
        let message = match has_changed {
            true => connection.receiver.recv_timeout(PAUSE).ok(),
            false => connection.receiver.recv().ok(),
        };
        match message {
            Some(Message::Request(request)) if connection.handle_shutdown(&request)? => {
                return Ok(true);
            }
            Some(Message::Request(request)) => {
                connection.sender.send(respond(&documents, request).into())?
            }
            Some(Message::Notification(news)) => {
                has_changed = true;
                match note(&mut documents, news) {
                    Ok(Some(closed)) => publish(closed, Vec::new(), None)?,
                    Ok(None) => {}
                    Err(error) => eprintln!("error: a notification cannot be read: {error}"),
                }
            }
            Some(Message::Response(_)) => {}
            // Any open file may use the one that changed.
            None if has_changed => {
                for (uri, version) in documents.versions() {
                    publish(uri.clone(), answers::diagnostics(&documents, uri), Some(version))?;
                }
                has_changed = false;
            }
            None => return Ok(false),
        }
    }
}

/// Gives the document that was closed, if one was.
fn note(documents: &mut Documents, news: Notification) -> serde_json::Result<Option<Uri>> {
    match news.method.as_str() {
        notification::DidOpenTextDocument::METHOD => {
            let opened = from_value::<lsp_types::DidOpenTextDocumentParams>(news.params)?;
            let document = opened.text_document;
            documents.set(document.uri, document.version, document.text);
        }
        notification::DidChangeTextDocument::METHOD => {
            let mut changed = from_value::<lsp_types::DidChangeTextDocumentParams>(news.params)?;
            if let Some(whole) = changed.content_changes.pop() {
                documents.set(changed.text_document.uri, changed.text_document.version, whole.text);
            }
        }
        notification::DidCloseTextDocument::METHOD => {
            let closed = from_value::<lsp_types::DidCloseTextDocumentParams>(news.params)?;
            documents.close(&closed.text_document.uri);
            return Ok(Some(closed.text_document.uri));
        }
        _ => {}
    }
    Ok(None)
}

fn respond(documents: &Documents, request: Request) -> Response {
    match request.method.as_str() {
        request::CodeActionRequest::METHOD => {
            answer::<request::CodeActionRequest>(documents, request, answers::actions)
        }
        request::Completion::METHOD => {
            answer::<request::Completion>(documents, request, answers::completions)
        }
        request::HoverRequest::METHOD => {
            answer::<request::HoverRequest>(documents, request, answers::hover)
        }
        request::Formatting::METHOD => {
            answer::<request::Formatting>(documents, request, answers::formatting)
        }
        other => {
            let reason = format!("`{other}` is not supported");
            Response::new_err(request.id, ErrorCode::MethodNotFound as i32, reason)
        }
    }
}

fn answer<R: request::Request>(
    documents: &Documents,
    Request { id, params, .. }: Request,
    handler: fn(&Documents, R::Params) -> R::Result,
) -> Response {
    match from_value(params) {
        Ok(params) => Response::new_ok(id, handler(documents, params)),
        Err(error) => Response::new_err(id, ErrorCode::InvalidParams as i32, error.to_string()),
    }
}
