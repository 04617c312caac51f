//! How hard a model is asked to think, in its template's own variables.

use plimsoll_text::EFFORTS;
use serde_json::{Map, Value};

use super::{Fields, Model};
use crate::api::error::ApiError;

/// The variable that clients know, whichever the template reads.
const SWITCH: &str = "enable_thinking";

#[derive(Default)]
pub(in crate::api) struct Reasoning {
    /// Whether it should think at all, and the field that said so.
    switch: Option<(bool, String)>,
    /// The template's word for the level.
    effort: Option<String>,
}

impl Reasoning {
    /// Takes the level in the field `name`. A model with no levels can only do as it always does.
    pub fn effort(
        &mut self,
        fields: &mut Fields,
        name: &str,
        model: &Model,
    ) -> Result<(), ApiError> {
        let Some(asked) = fields.take::<String>(name)? else { return Ok(()) };
        self.effort = model.text.reasoning_effort(&asked).map(String::from);
        if self.effort.is_none() && !EFFORTS.contains(&&*asked) {
            return Err(fields.invalid(name, format!("must be one of {}", EFFORTS.join(", "))));
        }
        self.switch.get_or_insert((asked != "none", fields.param(name)));
        Ok(())
    }

    /// Takes `thinking`, as Anthropic and SGLang have it. Its budget is a target, and not a limit.
    pub fn thinking(&mut self, fields: &mut Fields) -> Result<(), ApiError> {
        let Some(mut thinking) = fields.object("thinking")? else { return Ok(()) };
        let is_on = match thinking.require::<String>("type")?.as_str() {
            "enabled" | "adaptive" => true,
            "disabled" => false,
            _ => return Err(thinking.invalid("type", "must be enabled, adaptive or disabled")),
        };
        self.switch = Some((is_on, "thinking".into()));
        thinking.pass_over(&["budget_tokens", "display"]);
        thinking.finish()
    }

    /// Adds to the client's own variables, which win.
    pub(super) fn apply(self, variables: &mut Map<String, Value>, model: &Model) -> Switch {
        let is_off = matches!(self.switch, Some((false, _)));
        let least = model.text.reasoning_effort("none").filter(|_| is_off);
        if let Some(effort) = least.or(self.effort.as_deref()) {
            variables.entry("reasoning_effort").or_insert(effort.into());
        }
        let name = model.text.thinking_switch();
        let (has_switch, name) = (name.is_some(), name.unwrap_or(SWITCH));
        if let Some(own) = variables.get(SWITCH).cloned() {
            variables.entry(name).or_insert(own);
        }
        match (variables.get(name), self.switch) {
            (Some(own), asked) if *own == false => {
                let asked = asked.filter(|(is_on, _)| !is_on && !has_switch);
                Switch::Off { insisted_by: asked.map(|(_, param)| param) }
            }
            (None, Some((is_on, param))) => {
                variables.extend(has_switch.then(|| (name.into(), is_on.into())));
                let insisted_by = (!has_switch).then_some(param);
                if is_on { Switch::Free } else { Switch::Off { insisted_by } }
            }
            _ => Switch::Free,
        }
    }
}

pub(super) enum Switch {
    Free,
    Off {
        /// The field to refuse, if the template leaves it to the model whether to think.
        insisted_by: Option<String>,
    },
}
