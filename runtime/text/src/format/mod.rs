//! How each family writes its calls and its reasoning, as data.
//!
//! The reply parser, the grammars and the prompt's own examples all read these descriptions, and
//! none of them knows a family.

mod calls;
mod pattern;
mod reasoning;
mod write;

pub(crate) use calls::{Body, CallFormat, Ids, Pairs};
pub(crate) use pattern::{Fit, Pattern, Piece};
pub(crate) use reasoning::ReasoningFormat;
pub(crate) use write::{Writer, spaced};

use crate::LoadError;

/// Markers that are part of a reply's text, even where a tokenizer calls them special.
pub(crate) const TEXT_MARKERS: [&str; 8] = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "</arg_value>",
];

const NO_REASONING: &str = "none";

/// How a model writes a tool call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ToolFormat(pub(crate) &'static str);

impl ToolFormat {
    /// The word for it in a spec.
    pub fn name(self) -> &'static str {
        self.0
    }
}

/// The formats that a spec names, in place of those that the template suggests.
#[derive(Clone, Copy, Debug, Default)]
pub struct Formats<'a> {
    pub tools: Option<&'a str>,
    pub reasoning: Option<&'a str>,
}

impl Formats<'_> {
    /// Every word that `tools` may be.
    pub fn tool_names() -> impl Iterator<Item = &'static str> {
        calls::ALL.iter().map(|format| format.name)
    }

    /// Every word that `reasoning` may be.
    pub fn reasoning_names() -> impl Iterator<Item = &'static str> {
        reasoning::ALL.iter().map(|format| format.name).chain([NO_REASONING])
    }

    /// `None` if the spec names none, and this template's source shows none.
    pub(crate) fn of_calls(&self, source: &str) -> Result<Option<&'static CallFormat>, LoadError> {
        let Some(name) = self.tools else {
            return Ok(calls::ALL.into_iter().find(|format| shows(source, format.signs)));
        };
        let named = calls::ALL.into_iter().find(|format| format.name == name);
        named.map(Some).ok_or_else(|| unknown("tool_format", name))
    }

    /// `None` for a model that does not reason.
    pub(crate) fn of_reasoning(
        &self,
        source: &str,
    ) -> Result<Option<&'static ReasoningFormat>, LoadError> {
        let mut all = reasoning::ALL.into_iter();
        match self.reasoning {
            None => Ok(all.find(|format| shows(source, format.signs))),
            Some(NO_REASONING) => Ok(None),
            Some(name) => {
                let named = all.find(|format| format.name == name);
                named.map(Some).ok_or_else(|| unknown("reasoning_format", name))
            }
        }
    }
}

/// A sign that starts with `!` must be absent.
fn shows(source: &str, signs: &[&str]) -> bool {
    signs.iter().all(|sign| match sign.strip_prefix('!') {
        Some(absent) => !source.contains(absent),
        None => source.contains(sign),
    })
}

fn unknown(key: &str, name: &str) -> LoadError {
    LoadError::new(key, format!("there is no format `{name}`"))
}

#[cfg(test)]
mod tests;
