//! `/tokenize` and `/detokenize`, in the shape that vLLM's clients use.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State as Shared};
use axum::response::Response;
use serde_json::json;

use super::error::ApiError;
use super::request::{Conversation, Fields, Model, Prompt};
use super::{prepare, unless_revoked, wire};
use crate::state::{Caller, State};

pub(super) async fn tokenize(
    Shared(state): Shared<Arc<State>>,
    Extension(caller): Extension<Caller>,
    request: Request,
) -> Result<Response, ApiError> {
    let work = prepare::reply(&state, &caller, request, encode);
    unless_revoked(&state, &caller, work).await.map(wire::json_response)
}

pub(super) async fn detokenize(
    Shared(state): Shared<Arc<State>>,
    Extension(caller): Extension<Caller>,
    request: Request,
) -> Result<Response, ApiError> {
    let work = prepare::reply(&state, &caller, request, decode);
    unless_revoked(&state, &caller, work).await.map(wire::json_response)
}

fn encode(mut fields: Fields, model: &Model) -> Result<String, ApiError> {
    model.named(fields.take("model")?)?;
    let prompt = if fields.has("messages") {
        let conversation = Conversation::read(&mut fields, model)?;
        fields.finish()?;
        conversation.encode(model, "messages")?
    } else {
        let text: String = fields.require("prompt")?;
        let surround = fields.take("add_special_tokens")?.unwrap_or(true);
        fields.finish()?;
        Prompt::of_text(&text, surround, model)?
    };
    let (count, window, tokens) = (prompt.ids.len(), model.window, json!(*prompt.ids));
    Ok(json!({"count": count, "max_model_len": window, "tokens": tokens}).to_string())
}

fn decode(mut fields: Fields, model: &Model) -> Result<String, ApiError> {
    model.named(fields.take("model")?)?;
    let tokens: Vec<u32> = fields.require("tokens")?;
    fields.finish()?;
    if let Some(token) = tokens.iter().find(|&&token| token >= model.vocab) {
        let complaint = format!("holds {token}, but the vocabulary has {} tokens", model.vocab);
        return Err(ApiError::invalid("tokens", complaint));
    }
    Ok(json!({"prompt": model.text.tokenizer.decode(&tokens)}).to_string())
}
