//! `tools`, `tool_choice` and `response_format`.

use std::collections::HashSet;

use plimsoll_text::Tool;
use serde_json::{Map, Value, json};

use super::Fields;
use crate::api::error::ApiError;
use crate::api::limits;

/// What the model may do with the tools in its prompt.
pub(super) struct Offer {
    pub required: bool,
    pub parallel: bool,
    only: Option<String>,
}

impl Offer {
    pub fn allows(&self, tool: &Tool) -> bool {
        self.only.as_ref().is_none_or(|name| *name == tool.name)
    }
}

/// The tools for the prompt. With `tool_choice: "none"` the model is not told of any.
pub(super) fn read(fields: &mut Fields) -> Result<(Vec<Tool>, Option<Offer>), ApiError> {
    let list: Vec<Value> = fields.take("tools")?.unwrap_or_default();
    if list.len() > limits::TOOLS {
        return Err(fields.invalid("tools", format!("may hold at most {} tools", limits::TOOLS)));
    }
    let tools: Vec<Tool> = list.into_iter().enumerate().map(tool).collect::<Result<_, _>>()?;
    let mut names = HashSet::new();
    if let Some(again) = tools.iter().find(|tool| !names.insert(&tool.name)) {
        return Err(fields.invalid("tools", format!("has two tools named `{}`", again.name)));
    }

    let parallel = fields.take("parallel_tool_calls")?.unwrap_or(true);
    let choice: Value = fields.take("tool_choice")?.unwrap_or("auto".into());
    let refuse = |complaint: &str| Err(fields.invalid("tool_choice", complaint));
    let offer = match (choice.as_str(), choice["function"]["name"].as_str()) {
        (Some("none"), _) => return Ok((Vec::new(), None)),
        (Some("auto"), _) if tools.is_empty() => return Ok((tools, None)),
        (Some("auto"), _) => Offer { required: false, parallel, only: None },
        (Some("required"), _) if tools.is_empty() => return refuse("needs `tools`"),
        (Some("required"), _) => Offer { required: true, parallel, only: None },
        (_, Some(name)) if tools.iter().any(|tool| tool.name == name) => {
            Offer { required: true, parallel: false, only: Some(name.into()) }
        }
        (_, Some(name)) => return refuse(&format!("names `{name}`, which is not in `tools`")),
        _ => return refuse(r#"must be "none", "auto", "required" or a named function"#),
    };
    Ok((tools, Some(offer)))
}

fn tool((index, given): (usize, Value)) -> Result<Tool, ApiError> {
    let refuse = |field: &str, complaint: &str| {
        Err(ApiError::invalid(&format!("tools[{index}]{field}"), complaint))
    };
    if !given.is_object() {
        return refuse("", "must be an object");
    }
    if !given["type"].is_null() && given["type"] != "function" {
        return refuse(".type", "must be `function`");
    }
    // Workers AI also takes a function without OpenAI's wrapper.
    let definition = match given.get("function") {
        Some(_) => given,
        None => json!({"type": "function", "function": given}),
    };

    let function = &definition["function"];
    let is_name = |name: &&str| {
        (1..=limits::TOOL_NAME_BYTES).contains(&name.len())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.:".contains(&byte))
    };
    let Some(name) = function["name"].as_str().filter(is_name) else {
        let limit = limits::TOOL_NAME_BYTES;
        return refuse(
            ".function.name",
            &format!("must be 1 to {limit} of a-z, A-Z, 0-9 and _-.:"),
        );
    };
    let parameters = &function["parameters"];
    let is_of_object = parameters["type"].is_null() || parameters["type"] == "object";
    if !(parameters.is_null() || parameters.is_object() && is_of_object) {
        return refuse(".function.parameters", "must be the JSON schema of an object");
    }
    if !(function["strict"].is_null() || function["strict"].is_boolean()) {
        return refuse(".function.strict", "must be true or false");
    }
    Ok(Tool { name: name.into(), definition })
}

/// The schema that `response_format` asks for, if it asks for JSON.
pub(super) fn response_schema(fields: &mut Fields) -> Result<Option<Value>, ApiError> {
    let Some(mut format) = fields.object("response_format")? else { return Ok(None) };
    let schema = match format.require::<String>("type")?.as_str() {
        "text" => None,
        "json_object" => Some(json!({"type": "object"})),
        "json_schema" => Some(json_schema(format.require("json_schema")?)?),
        _ => return Err(format.invalid("type", "must be text, json_object or json_schema")),
    };
    format.finish()?;
    check_size(schema.iter(), "response_format")?;
    Ok(schema)
}

/// OpenAI wraps a schema with its name; Workers AI gives the schema itself.
fn json_schema(mut given: Map<String, Value>) -> Result<Value, ApiError> {
    let is_wrapper = given.keys().all(|key| ["name", "description", "strict"].contains(&&**key));
    match given.remove("schema") {
        Some(Value::Object(schema)) => Ok(schema.into()),
        None if !is_wrapper => Ok(given.into()),
        _ => Err(ApiError::invalid("response_format.json_schema.schema", "must be an object")),
    }
}

/// Refuses schemas that together are too large to compile.
pub(super) fn check_size<'a>(
    schemas: impl Iterator<Item = &'a Value>,
    param: &str,
) -> Result<(), ApiError> {
    let (bytes, limit) = (schemas.map(|one| one.to_string().len()).sum(), limits::SCHEMA_BYTES);
    if limit < bytes {
        let complaint = format!("has {bytes} bytes of schema, over the limit of {limit}");
        return Err(ApiError::invalid(param, complaint));
    }
    Ok(())
}
