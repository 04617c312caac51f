//! The schema that a tool's arguments are held to.

use regex_syntax::ast::parse::Parser;
use serde_json::{Map, Value, json};

use crate::Tool;

/// The keywords by which an object can have more than its `properties`.
const OPENINGS: [&str; 7] = [
    "additionalProperties",
    "patternProperties",
    "minProperties",
    "allOf",
    "anyOf",
    "oneOf",
    "$ref",
];

/// Always an object. Unless the schema says otherwise it has only the listed properties, since a
/// tool fails on invented ones.
pub(super) fn schema(tool: &Tool) -> Value {
    let mut schema = match tool.parameters().clone() {
        Value::Object(schema) if !schema.is_empty() => schema,
        _ => return json!({"type": "object", "additionalProperties": false}),
    };
    schema.insert("type".into(), "object".into());
    if lists_every_property(&schema) {
        schema.insert("additionalProperties".into(), false.into());
    }
    let mut schema = schema.into();
    if !tool.is_strict() {
        drop_foreign_patterns(&mut schema);
    }
    schema
}

fn lists_every_property(schema: &Map<String, Value>) -> bool {
    let Some(Value::Object(properties)) = schema.get("properties") else { return false };
    let mut required = schema.get("required").and_then(Value::as_array).into_iter().flatten();
    OPENINGS.iter().all(|keyword| !schema.contains_key(*keyword))
        && required.all(|name| name.as_str().is_some_and(|name| properties.contains_key(name)))
}

/// JavaScript's patterns can look around and refer back, which no automaton can.
fn drop_foreign_patterns(node: &mut Value) {
    match node {
        Value::Array(items) => items.iter_mut().for_each(drop_foreign_patterns),
        Value::Object(fields) => fields.retain(|key, value| match (&**key, &*value) {
            ("pattern", Value::String(pattern)) => Parser::new().parse(pattern).is_ok(),
            ("const" | "enum", _) => true,
            _ => {
                drop_foreign_patterns(value);
                true
            }
        }),
        _ => {}
    }
}
