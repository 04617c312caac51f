//! OpenAI's completion and chat objects.

use plimsoll_text::ToolCall;

use super::object::Object;
use super::{Reply, logprobs};
use crate::api::request::{Dialect, Prompt};
use crate::api::run::{Part, Usage};

/// How much of a choice an object holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Extent {
    Whole,
    /// A chat stream's first event, which gives the role.
    Opening,
    /// A later event, after this many tool calls.
    Following(usize),
}

/// The fields that a reply and each of its events start with.
pub(super) fn head(reply: &Reply) -> Object {
    let (prefix, object) = match reply.job.dialect {
        Dialect::Completion => ("cmpl", "text_completion"),
        _ if reply.job.options.stream => ("chatcmpl", "chat.completion.chunk"),
        _ => ("chatcmpl", "chat.completion"),
    };
    Object::new()
        .with("id", format!("{prefix}-{}", reply.request_id))
        .with("object", object)
        .with("created", reply.created)
        .with("model", &reply.job.model)
        .with("system_fingerprint", &reply.state.fingerprint)
}

/// A whole reply, with a gap for its choices.
pub(super) fn envelope(reply: &Reply, used: Usage) -> Object {
    head(reply).with_gap("choices").with_object("usage", usage(used))
}

pub(super) fn usage(used: Usage) -> Object {
    Object::new()
        .with("prompt_tokens", used.prompt)
        .with("completion_tokens", used.completion)
        .with("total_tokens", used.prompt + used.completion)
        .with_object("prompt_tokens_details", Object::new().with("cached_tokens", used.cached))
}

pub(super) fn choice(reply: &Reply, index: usize, part: &Part, extent: Extent) -> Object {
    let (options, tokenizer) = (&reply.job.options, &reply.state.text.tokenizer);
    let is_completion = reply.job.dialect == Dialect::Completion;
    let mut choice = Object::new().with("index", index);
    choice = match extent {
        _ if is_completion => match &part.echo {
            Some(Prompt { ids, own }) => {
                choice.with("text", tokenizer.decode(&ids[own.clone()]) + &part.delta.content)
            }
            None => choice.with("text", &part.delta.content),
        },
        Extent::Whole => choice.with_object("message", message(reply, index, part, extent)),
        _ => choice.with_object("delta", message(reply, index, part, extent)),
    };
    choice = match options.logprobs {
        Some(_) if is_completion => {
            choice.with_object("logprobs", logprobs::for_completion(&part.scores, tokenizer))
        }
        Some(_) if extent == Extent::Whole || !part.scores.is_empty() => {
            choice.with_object("logprobs", logprobs::for_chat(&part.scores, tokenizer))
        }
        _ => choice.with("logprobs", ()),
    };
    choice = choice
        .with("finish_reason", part.reason)
        .with_some("token_ids", options.token_ids.then_some(&part.token_ids));
    let prompt = &reply.job.prompts[index / options.n as usize].ids;
    let with_prompt = options.token_ids && extent == Extent::Whole;
    choice.with_some("prompt_token_ids", with_prompt.then_some(&**prompt))
}

fn message(reply: &Reply, choice: usize, part: &Part, extent: Extent) -> Object {
    let delta = &part.delta;
    let present = |text: &String| !text.is_empty();
    let content = present(&delta.content).then_some(&delta.content);
    let message = match extent {
        Extent::Opening => Object::new().with("role", "assistant").with("content", ""),
        Extent::Following(_) => Object::new().with_some("content", content),
        Extent::Whole => Object::new()
            .with("role", "assistant")
            .with("content", content.or(delta.calls.is_empty().then_some(&delta.content)))
            .with("refusal", ()),
    };
    let reasoning = present(&delta.reasoning).then_some(&delta.reasoning);
    let message = message.with_some("reasoning_content", reasoning);
    if delta.calls.is_empty() {
        return message;
    }

    let earlier = if let Extent::Following(earlier) = extent { earlier } else { 0 };
    let call = |(index, call): (usize, &ToolCall)| {
        let function = Object::new().with("name", &call.name).with("arguments", &call.arguments);
        Object::new()
            .with_some("index", (extent != Extent::Whole).then_some(index))
            .with("id", call_id(reply, choice, index))
            .with("type", "function")
            .with_object("function", function)
    };
    message.with_list("tool_calls", (earlier..).zip(&delta.calls).map(call))
}

/// Within the 40 characters that OpenAI allows, so that a conversation can move there.
fn call_id(reply: &Reply, choice: usize, call: usize) -> String {
    let digest = blake3::hash(format!("{} {choice} {call}", reply.request_id).as_bytes());
    format!("call_{}", &digest.to_hex()[..24])
}
