//! `/tokenize` and `/detokenize`, in the shape that vLLM's and SGLang's clients use.

use serde_json::json;

use super::error::ApiError;
use super::request::{Conversation, Fields, Model, Prompt};

pub(super) fn encode(mut fields: Fields, model: &Model) -> Result<String, ApiError> {
    model.named(fields.take("model")?)?;
    let prompt = if fields.has("messages") {
        let conversation = Conversation::read(&mut fields, model)?;
        fields.finish()?;
        conversation.encode(model)?.0
    } else {
        let text: String = fields.require("prompt")?;
        let surround = fields.take("add_special_tokens")?.unwrap_or(true);
        fields.finish()?;
        Prompt::of_text(&text, surround, "prompt", model)?
    };
    let (count, window, tokens) = (prompt.ids.len(), model.room, json!(*prompt.ids));
    Ok(json!({"count": count, "max_model_len": window, "tokens": tokens}).to_string())
}

pub(super) fn decode(mut fields: Fields, model: &Model) -> Result<String, ApiError> {
    model.named(fields.take("model")?)?;
    let tokens: Vec<u32> = fields.require("tokens")?;
    fields.finish()?;
    if let Some(token) = tokens.iter().find(|&&token| token >= model.vocab) {
        let complaint = format!("holds {token}, but the vocabulary has {} tokens", model.vocab);
        return Err(ApiError::invalid("tokens", complaint));
    }
    let text = model.text.tokenizer.decode(&tokens);
    Ok(json!({"prompt": text, "text": text}).to_string())
}
