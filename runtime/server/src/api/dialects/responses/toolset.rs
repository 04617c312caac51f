//! A response's `tools`. The model knows only functions, so the other kinds become functions.

use std::collections::HashMap;

use plimsoll_text::Tool;
use serde_json::{Value, json};

use crate::api::error::ApiError;
use crate::api::limits::NAMESPACE_BYTES;
use crate::api::request::{Fields, Offer, Tools, messages, tools};

/// OpenAI's own tools that agents offer unasked. The model is not told of them, so it uses none.
const UNASKED: [&str; 3] = ["web_search", "tool_search", "image_generation"];

/// How the client knows a tool.
#[derive(Default)]
pub(super) struct Known {
    pub namespace: Option<String>,
    /// It takes one text instead of an object.
    pub is_custom: bool,
}

/// By the name that the model knows.
pub(super) type Names = HashMap<String, Known>;

pub(super) fn joined(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.into(), |namespace| format!("{namespace}.{name}"))
}

#[derive(Default)]
pub(super) struct Toolset {
    tools: Vec<Tool>,
    names: Names,
}

impl Toolset {
    /// Adds the `tools` of a request, or of an item of its input.
    pub fn read(&mut self, fields: &mut Fields) -> Result<(), ApiError> {
        let (path, tools) = (fields.param("tools"), fields.take("tools")?.unwrap_or_default());
        messages::each(&path, tools, |it| self.add(it, None)).map(drop)
    }

    /// With the request's `tool_choice`.
    pub fn offered(self, fields: &mut Fields) -> Result<(Tools, Names), ApiError> {
        let name = |tool: &Value| Some(joined(tool["namespace"].as_str(), tool["name"].as_str()?));
        Ok((Tools::new(self.tools, Offer::read(fields, name)?)?, self.names))
    }

    fn add(&mut self, mut fields: Fields, namespace: Option<&str>) -> Result<(), ApiError> {
        let is_custom = match fields.take::<String>("type")?.as_deref().unwrap_or("function") {
            "function" => false,
            "custom" => true,
            "namespace" if namespace.is_none() => return self.add_namespace(fields),
            kind if UNASKED.iter().any(|it| kind.starts_with(it)) => return Ok(()),
            kind => {
                let complaint = format!("is `{kind}`, but this server has no tools of its own");
                return Err(fields.invalid("type", complaint));
            }
        };
        let name = joined(namespace, &fields.require::<String>("name")?);
        let format = is_custom.then(|| fields.take::<Value>("format")).transpose()?;
        let mut tool = tools::flat(name.clone(), fields)?;
        if let Some(format) = format.map(Option::unwrap_or_default) {
            let mut input = json!({"type": "string"});
            if let Some(grammar) = format["definition"].as_str() {
                input["description"] = format!("It must match this grammar:\n{grammar}").into();
            }
            tool.definition["function"]["parameters"] =
                json!({"type": "object", "properties": {"input": input}, "required": ["input"]});
        }
        self.tools.push(tool);
        self.names.insert(name, Known { namespace: namespace.map(String::from), is_custom });
        Ok(())
    }

    /// What it says of all its tools goes before what the first says of itself.
    fn add_namespace(&mut self, mut fields: Fields) -> Result<(), ApiError> {
        let (name, first) = (fields.require::<String>("name")?, self.tools.len());
        if name.len() > NAMESPACE_BYTES {
            return Err(fields.invalid("name", format!("must be at most {NAMESPACE_BYTES} bytes")));
        }
        let (path, members) = (fields.param("tools"), fields.require("tools")?);
        messages::each(&path, members, |member| self.add(member, Some(&name)))?;
        if let Some((about, first)) =
            fields.take::<String>("description")?.zip(self.tools.get_mut(first))
        {
            let own = &mut first.definition["function"]["description"];
            *own = format!("{about}\n\n{}", own.as_str().unwrap_or_default()).trim().into();
        }
        Ok(())
    }
}
