//! Raw prompts, as text or as token ids.

use std::ops::Range;
use std::sync::Arc;

use serde_json::Value;

use super::Model;
use super::fields::Field;
use crate::api::error::ApiError;
use crate::api::limits;

/// An encoded prompt.
#[derive(Clone)]
pub(in crate::api) struct Prompt {
    pub ids: Arc<[u32]>,
    /// The tokens that the client wrote, without those that the tokenizer put around them.
    pub own: Range<usize>,
}

impl Prompt {
    pub fn of_ids(ids: Vec<u32>) -> Prompt {
        Prompt { own: 0..ids.len(), ids: ids.into() }
    }

    /// `param` is the field that held the text.
    pub fn of_text(
        text: &str,
        surround: bool,
        param: &str,
        model: &Model,
    ) -> Result<Prompt, ApiError> {
        let refused = |error| ApiError::of_text(error, param);
        if !surround {
            return model.text.encode_bare(text, model.window).map(Prompt::of_ids).map_err(refused);
        }
        let ids = model.text.encode_prompt(text, model.window).map_err(refused)?;
        let (before, after) = model.text.tokenizer.surrounding_counts();
        Ok(Prompt { own: before..ids.len() - after, ids: ids.into() })
    }
}

/// One prompt or a list of them, not yet encoded.
pub(in crate::api) struct Inputs {
    /// The field that held them.
    pub param: &'static str,
    pub is_list: bool,
    each: Vec<Input>,
}

enum Input {
    Text(String),
    Ids(Vec<u32>),
}

impl Inputs {
    pub fn read(given: Value, param: &'static str) -> Result<Inputs, ApiError> {
        let input = |value| match value {
            Value::String(text) => Some(Input::Text(text)),
            other => Vec::from_json(other).map(Input::Ids),
        };
        let (is_list, each) = match given {
            Value::Array(several) if several.first().is_some_and(|first| !first.is_number()) => {
                (true, several.into_iter().map(input).collect())
            }
            single => (false, input(single).map(|input| vec![input])),
        };
        let complaint =
            "must be a string, a list of token ids (whole numbers from 0), or a list of those";
        Ok(Inputs {
            param,
            is_list,
            each: each.ok_or_else(|| ApiError::invalid(param, complaint))?,
        })
    }

    pub fn count(&self) -> usize {
        self.each.len()
    }

    /// Each is to have `n` choices. `surround` adds the tokens that the tokenizer puts around text.
    pub fn encode(self, n: u32, surround: bool, model: &Model) -> Result<Vec<Prompt>, ApiError> {
        if self.count() * n as usize > limits::CHOICES {
            let complaint = format!("times `n` may make at most {} choices", limits::CHOICES);
            return Err(ApiError::invalid(self.param, complaint));
        }
        let encode = |input| {
            let prompt = match input {
                Input::Text(text) => Prompt::of_text(&text, surround, self.param, model)?,
                Input::Ids(ids) => Prompt::of_ids(ids),
            };
            let empty = || ApiError::invalid(self.param, "must not be empty");
            if prompt.own.is_empty() { Err(empty()) } else { Ok(prompt) }
        };
        self.each.into_iter().map(encode).collect()
    }
}
