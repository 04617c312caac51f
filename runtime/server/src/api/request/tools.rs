//! The tools of a conversation, and what the model may do with them.

use std::collections::HashSet;

use plimsoll_text::Tool;
use serde_json::{Map, Value, json};

use super::Fields;
use crate::api::error::ApiError;
use crate::api::limits;

/// What the model may do with the tools in its prompt.
pub(in crate::api) struct Offer {
    pub required: bool,
    pub parallel: bool,
    /// The names that it may call, if not all.
    pub only: Option<HashSet<String>>,
}

#[derive(Default)]
pub(in crate::api) struct Tools {
    pub(super) shown: Vec<Tool>,
    pub(super) offer: Option<Offer>,
}

impl Tools {
    /// With no offer, the model is not told of any tool.
    pub fn new(tools: Vec<Tool>, offer: Option<Offer>) -> Result<Tools, ApiError> {
        if tools.len() > limits::TOOLS {
            let complaint = format!("may hold at most {} tools", limits::TOOLS);
            return Err(ApiError::invalid("tools", complaint));
        }
        let mut names = HashSet::new();
        if let Some(again) = tools.iter().find(|tool| !names.insert(&tool.name)) {
            return Err(ApiError::invalid(
                "tools",
                format!("has two tools named `{}`", again.name),
            ));
        }
        let Some(offer) = offer else { return Ok(Tools::default()) };
        if let Some(name) = offer.only.iter().flatten().filter(|name| !names.contains(name)).min() {
            let complaint = format!("names `{name}`, which is not in `tools`");
            return Err(ApiError::invalid("tool_choice", complaint));
        }
        let has_none = offer.only.as_ref().map_or(tools.is_empty(), HashSet::is_empty);
        if has_none && offer.required {
            return Err(ApiError::invalid("tool_choice", "needs `tools`"));
        }
        Ok(Tools { shown: tools, offer: (!has_none).then_some(offer) })
    }

    /// OpenAI's chat fields.
    pub fn read(fields: &mut Fields) -> Result<Tools, ApiError> {
        let list: Vec<Value> = fields.take("tools")?.unwrap_or_default();
        let tools = list.into_iter().enumerate().map(wrapped).collect::<Result<_, _>>()?;
        let name = |tool: &Value| tool["function"]["name"].as_str().map(String::from);
        Tools::new(tools, Offer::read(fields, name)?)
    }
}

impl Offer {
    /// OpenAI's `tool_choice` and `parallel_tool_calls`. `name` finds the tool that a choice means.
    pub fn read(
        fields: &mut Fields,
        name: impl Fn(&Value) -> Option<String>,
    ) -> Result<Option<Offer>, ApiError> {
        let parallel = fields.take("parallel_tool_calls")?.unwrap_or(true);
        let choice: Value = fields.take("tool_choice")?.unwrap_or("auto".into());
        let of_mode = |mode: &Value, only| match mode.as_str()? {
            mode @ ("auto" | "required") => {
                Some(Offer { required: mode != "auto", parallel, only })
            }
            _ => None,
        };
        let offer = match &choice {
            none if none == "none" => return Ok(None),
            Value::String(_) => of_mode(&choice, None),
            _ if choice["type"] == "allowed_tools" => {
                let allowed = choice.get("allowed_tools").unwrap_or(&choice);
                let names =
                    allowed["tools"].as_array().and_then(|it| it.iter().map(name).collect());
                names.and_then(|names| of_mode(&allowed["mode"], Some(names)))
            }
            _ => name(&choice).map(Offer::one_call_to),
        };
        let complaint =
            r#"must be "none", "auto", "required", a named function or `allowed_tools`"#;
        offer.map(Some).ok_or_else(|| fields.invalid("tool_choice", complaint))
    }

    pub fn one_call_to(name: String) -> Offer {
        Offer { required: true, parallel: false, only: Some([name].into()) }
    }

    pub(super) fn allows(&self, tool: &Tool) -> bool {
        self.only.as_ref().is_none_or(|names| names.contains(&tool.name))
    }
}

fn wrapped((index, given): (usize, Value)) -> Result<Tool, ApiError> {
    let path = format!("tools[{index}]");
    if !given.is_object() {
        return Err(ApiError::invalid(&path, "must be an object"));
    }
    if !given["type"].is_null() && given["type"] != "function" {
        return Err(ApiError::invalid(&format!("{path}.type"), "must be `function`"));
    }
    // Workers AI also takes a function without OpenAI's wrapper.
    let definition = match given.get("function") {
        Some(_) => given,
        None => json!({"type": "function", "function": given}),
    };
    checked(definition, |key| format!("{path}.function.{key}"))
}

/// What a client says of where and when a tool is run, and of what it gives back.
const HINTS: [&str; 5] =
    ["allowed_callers", "async", "defer_loading", "eager_input_streaming", "output_schema"];

/// A tool whose fields have no wrapper. The model is shown what OpenAI's chat would show it.
pub(in crate::api) fn flat(name: String, mut fields: Fields) -> Result<Tool, ApiError> {
    let mut function = Map::from_iter([("name".into(), name.into())]);
    for key in ["description", "parameters", "strict"] {
        function.extend(fields.take::<Value>(key)?.map(|value| (key.into(), value)));
    }
    let tool = checked(json!({"type": "function", "function": function}), |key| fields.param(key))?;
    fields.pass_over(&HINTS);
    fields.finish().map(|()| tool)
}

/// `param` gives the full name of one of the function's fields.
fn checked(definition: Value, param: impl Fn(&str) -> String) -> Result<Tool, ApiError> {
    let refuse = |key, complaint: &str| Err(ApiError::invalid(&param(key), complaint));
    let function = &definition["function"];
    let is_name = |name: &&str| {
        (1..=limits::TOOL_NAME_BYTES).contains(&name.len())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.:".contains(&byte))
    };
    let Some(name) = function["name"].as_str().filter(is_name) else {
        let limit = limits::TOOL_NAME_BYTES;
        return refuse("name", &format!("must be 1 to {limit} of a-z, A-Z, 0-9 and _-.:"));
    };
    if !(function["strict"].is_null() || function["strict"].is_boolean()) {
        return refuse("strict", "must be true or false");
    }
    let parameters = &function["parameters"];
    let is_of_object = parameters["type"].is_null() || parameters["type"] == "object";
    if function["strict"] == true
        && !(parameters.is_null() || parameters.is_object() && is_of_object)
    {
        return refuse("parameters", "must be the JSON schema of an object");
    }
    Ok(Tool { name: name.into(), definition })
}
