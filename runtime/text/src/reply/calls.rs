//! Reads the body of one tool call.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::{END_KEY, END_VALUE, KEY, ToolCall, VALUE};
use crate::Tool;

/// `{"name": …, "arguments": {…}}`. The arguments keep the model's own spelling, digits included.
pub(super) fn json(body: &str) -> Option<ToolCall> {
    #[derive(Deserialize)]
    struct Call<'a> {
        name: String,
        #[serde(borrow, alias = "parameters")]
        arguments: Option<&'a RawValue>,
    }

    let call: Call = serde_json::from_str(body).ok()?;
    let written = call.arguments.map_or("{}", RawValue::get);
    // Some models write the object inside a string, as OpenAI's replies do.
    let arguments = serde_json::from_str(written).unwrap_or_else(|_| written.to_owned());
    let is_object = json_text(&arguments).is_some_and(|text| text.starts_with('{'));
    (is_object && !call.name.is_empty()).then_some(ToolCall { name: call.name, arguments })
}

/// The name in a call that has got as far as the opening brace of its arguments.
pub(super) fn json_head(head: &str) -> Option<String> {
    let call = json(&format!("{head} }}}}"))?;
    (call.arguments == "{ }").then_some(call.name)
}

/// `NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>…`, where strings are bare and other
/// values are JSON.
pub(super) fn tagged(body: &str, tools: &[Tool]) -> Option<ToolCall> {
    let (name, mut rest) = body.split_at(body.find(KEY).unwrap_or(body.len()));
    let name = name.trim();
    if name.is_empty() || name.contains(|c: char| c.is_whitespace() || c == '<') {
        return None;
    }
    let tool = tools.iter().find(|tool| tool.name == name);
    let properties = tool.map_or(&Value::Null, |tool| &tool.parameters()["properties"]);

    let mut fields = Vec::new();
    while !rest.trim_start().is_empty() {
        let (key, after) = rest.trim_start().strip_prefix(KEY)?.split_once(END_KEY)?;
        let (value, after) = after.trim_start().strip_prefix(VALUE)?.split_once(END_VALUE)?;
        let key = key.trim();
        fields.push(format!("{}: {}", Value::from(key), typed(value, &properties[key])));
        rest = after;
    }
    Some(ToolCall { name: name.into(), arguments: format!("{{{}}}", fields.join(", ")) })
}

/// `42` is a string only where the schema allows a string and no number.
pub(super) fn typed(value: &str, schema: &Value) -> String {
    let literal = json_text(value).filter(|text| {
        let kinds: &[&str] = match text.as_bytes()[0] {
            b'"' => &[],
            b'{' => &["object"],
            b'[' => &["array"],
            b'n' => &["null"],
            b't' | b'f' => &["boolean"],
            _ => &["number", "integer"],
        };
        !allows(schema, "string") || kinds.iter().any(|kind| allows(schema, kind))
    });
    literal.map_or_else(|| Value::from(value).to_string(), str::to_owned)
}

/// Whether [`typed`] makes a string of every value.
pub(super) fn is_only_text(schema: &Value) -> bool {
    let others = ["object", "array", "null", "boolean", "number", "integer"];
    allows(schema, "string") && !others.iter().any(|kind| allows(schema, kind))
}

fn allows(schema: &Value, kind: &str) -> bool {
    let items = |key: &str| schema[key].as_array().into_iter().flatten();
    schema["type"] == kind
        || items("type").any(|one| one == kind)
        || (kind == "string" && items("enum").any(Value::is_string))
        || items("anyOf").chain(items("oneOf")).any(|one| allows(one, kind))
}

/// `text` without the white space around it, if it is JSON.
fn json_text(text: &str) -> Option<&str> {
    serde_json::from_str::<&RawValue>(text).ok().map(RawValue::get)
}
