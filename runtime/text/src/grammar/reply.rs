//! The grammar of a whole reply: reasoning, and then calls or an answer.

use serde_json::{Value, json};

use super::lark::{ANY_TEXT, Lark, either, literal};
use super::values::Values;
use super::{Calls, Language, Shape, Source, arguments};
use crate::format::{Body, CallFormat, Pattern, ReasoningFormat};
use crate::{Text, Thinking, Tool};

/// Any text that does not open with a brace.
const NO_OBJECT: &str = r"/\s*([^{\s](?s:.*))?/";

pub(super) fn source(
    text: &Text,
    shape: &Shape,
    language: Option<&Language>,
) -> Result<Source, String> {
    let (format, reasoning) = (text.calls, text.reasoning.unwrap_or(ReasoningFormat::DEFAULT));
    let mut lark = Lark::new(text.tokenizer.controls());
    // First, so that errors in it have the client's own line numbers.
    let own = language.map(|language| language.rule(&mut lark)).transpose()?;
    let anchors = anchors(shape.calls.map(|_| format), reasoning);
    let anchors: Vec<&str> = anchors.iter().map(String::as_str).collect();
    let is_free = own.is_none() && shape.answer.is_none();
    let is_required = shape.calls.is_some_and(|calls| calls.required);
    // Where a reply is a list of messages, a reply that has no reasoning has opened its answer.
    let messages = Some(reasoning).filter(|format| !format.answer.is_empty());
    let is_in_answer = shape.thinking == Thinking::No;

    // What may follow the reasoning, and what may end it early.
    let (mut replies, mut interruption) = (Vec::new(), None);
    if let Some(calls) = &shape.calls {
        let rest = after_trigger(&mut lark, format, calls, shape.answer.is_some())?;
        let lead = match (messages, is_free && !is_required) {
            (Some(messages), has_prose) => {
                let body = if has_prose { ANY_TEXT } else { "\"\"" };
                let prose = lark.until(body, messages.close, &anchors);
                let preamble = messages.preamble.filter(|_| has_prose);
                let before = match preamble {
                    _ if is_in_answer => prose,
                    Some(header) => format!("({} {prose})?", lark.markup(header)),
                    None => String::new(),
                };
                format!("{before} {}", lark.markup(format.trigger))
            }
            (None, true) if !format.trigger.is_empty() => {
                lark.until(ANY_TEXT, format.trigger, &anchors)
            }
            (None, _) => lark.markup(format.trigger),
        };
        replies.push(format!("{lead} {rest}"));
        interruption = (!format.trigger.is_empty()).then_some(rest);
    }
    if !is_required {
        let header = messages.filter(|_| !is_in_answer).map_or("", |messages| messages.answer);
        let answer = match (own, shape.answer) {
            (Some(rule), _) => rule,
            (None, Some(answer)) => {
                lark.schemas.push(answer.to_string());
                lark.json(answer.clone(), false)?
            }
            _ if format.is_bare() => NO_OBJECT.into(),
            _ if anchors.is_empty() => ANY_TEXT.into(),
            _ => lark.without(ANY_TEXT, &anchors),
        };
        replies.push(format!("{} {answer}", lark.markup(header)));
    }
    let reply = lark.rule(either(replies));
    if is_in_answer {
        return Ok(lark.finish(&reply));
    }

    let (before, after) = if messages.is_some() { ("", "") } else { (r#""\n"?"#, r"/\n{1,2}/?") };
    let thought = lark.until(ANY_TEXT, reasoning.close, &anchors);
    let mut thoughts = vec![format!("{thought} {after} {reply}")];
    if let Some(calls) = interruption {
        let close = Pattern::new(reasoning.close);
        let anchors = [&anchors[..], close.anchor().as_slice()].concat();
        thoughts.push(format!("{} {calls}", lark.until(ANY_TEXT, format.trigger, &anchors)));
    }
    let start = match shape.thinking {
        Thinking::Maybe => {
            format!("{before} {} {} | {reply}", lark.markup(reasoning.open), either(thoughts))
        }
        Thinking::Yes | Thinking::No => either(thoughts),
    };
    Ok(lark.finish(&start))
}

/// The markers that free text may not spell, since the parser could then see a call or a header.
fn anchors(calls: Option<&CallFormat>, reasoning: &ReasoningFormat) -> Vec<String> {
    let of_calls = calls.map(|it| [&[it.trigger], it.slips].concat());
    let recurring = Some(reasoning).filter(|it| it.recurs);
    let of_reasoning = recurring.map(|it| [&[it.open, it.close], it.other_closes].concat());
    let patterns = of_calls.into_iter().chain(of_reasoning).flatten().map(Pattern::new);
    let mut anchors: Vec<_> = patterns.filter_map(|it| it.anchor().map(String::from)).collect();
    anchors.sort();
    anchors.dedup();
    anchors
}

/// All of a reply's calls but the marker that starts them.
fn after_trigger(
    lark: &mut Lark,
    format: &CallFormat,
    calls: &Calls,
    beside_json: bool,
) -> Result<String, String> {
    let mut options = Vec::new();
    for tool in calls.tools {
        let enforced = calls.required || tool.is_strict();
        let schema = if enforced { arguments::schema(tool) } else { json!({"type": "object"}) };
        lark.schemas.extend(enforced.then(|| schema.to_string()));
        let name = literal(&tool.name);
        let heads = format.heads.iter().filter(|head| !head.is_empty());
        let heads: Vec<_> = heads.map(|head| lark.pattern(head, &name)).collect();
        let head = if heads.is_empty() { String::new() } else { either(heads) };
        options.push(format!("{head} {}", body(lark, format, tool, schema, beside_json)?));
    }
    let tail = lark.markup(format.tail);
    let call = lark.rule(format!("{} {tail}", either(options)));
    let next = format.next.filter(|_| calls.parallel);
    let more = next.map(|next| format!("({} {call})*", lark.markup(next))).unwrap_or_default();
    let all = format!("{} {call} {more} {}", lark.markup(format.first), lark.markup(format.last));
    Ok(lark.rule(all))
}

fn body(
    lark: &mut Lark,
    format: &CallFormat,
    tool: &Tool,
    schema: Value,
    beside_json: bool,
) -> Result<String, String> {
    let lenient = !tool.is_strict();
    match &format.body {
        // Both start with `{`, and one lexer must read them alike.
        Body::Object { key } if format.is_bare() && beside_json => {
            lark.json(whole_call(&tool.name, key, schema), lenient)
        }
        Body::Object { key } => {
            let head = literal(&format!(r#"{{"name": {}, "{key}": "#, json!(tool.name)));
            Ok(format!(r#"{head} {} "}}""#, lark.json(schema, lenient)?))
        }
        Body::Json => lark.json(schema, lenient),
        Body::Pairs(pairs) => Values::new(lark, format, &schema, lenient).pairs(pairs),
        Body::Relaxed { quote } => Values::new(lark, format, &schema, lenient).relaxed(quote),
    }
}

/// The schema of a call. The arguments get an `$id`, so that their references still start from them.
fn whole_call(name: &str, key: &str, mut arguments: Value) -> Value {
    arguments["$id"] = "urn:arguments".into();
    json!({
        "type": "object",
        "properties": {"name": {"const": name}, key: arguments},
        "required": ["name", key],
        "additionalProperties": false,
    })
}
