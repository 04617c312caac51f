//! Log-probabilities, in the two shapes that OpenAI gives them.

use std::borrow::Cow;

use plimsoll_text::Tokenizer;
use serde::{Serialize, Serializer};

use super::object::Object;
use crate::api::run::Score;

/// JSON readers make doubles, so a value is written as the double that equals it exactly. JSON has
/// no infinity.
fn exact(logprob: f32) -> f64 {
    logprob.max(f32::MIN).into()
}

/// A token's name. Tokens that are not whole characters must still differ, being keys of a map.
fn name(tokenizer: &Tokenizer, id: u32) -> Cow<'_, str> {
    let bytes = tokenizer.bytes(id);
    match str::from_utf8(bytes) {
        Ok("") => format!("token_id:{id}").into(),
        Ok(text) => text.into(),
        Err(_) => {
            let escapes: Vec<String> = bytes.iter().map(|byte| format!("\\x{byte:02x}")).collect();
            format!("bytes:{}", escapes.concat()).into()
        }
    }
}

/// A list that is serialised as it is computed.
struct Each<I>(I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for Each<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}

/// The likeliest tokens by name, then the chosen one if it is not among them.
struct Alternatives<'a>(&'a Score, &'a Tokenizer);

impl Serialize for Alternatives<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Alternatives(score, tokenizer) = *self;
        let Some(logprob) = score.logprob else { return serializer.serialize_none() };
        let mut named: Vec<(Cow<str>, f64)> = Vec::new();
        for &(id, logprob) in score.top.iter().chain(&[(score.id, logprob)]) {
            let name = name(tokenizer, id);
            if named.iter().all(|(earlier, _)| *earlier != name) {
                named.push((name, exact(logprob)));
            }
        }
        serializer.collect_map(named)
    }
}

pub(super) fn for_completion(scores: &[Score], tokenizer: &Tokenizer) -> Object {
    let scores = scores.iter();
    Object::new()
        .with("tokens", Each(scores.clone().map(|score| name(tokenizer, score.id))))
        .with("token_logprobs", Each(scores.clone().map(|score| score.logprob.map(exact))))
        .with("top_logprobs", Each(scores.clone().map(|score| Alternatives(score, tokenizer))))
        .with("text_offset", Each(scores.map(|score| score.offset)))
}

pub(super) fn for_chat(scores: &[Score], tokenizer: &Tokenizer) -> Object {
    let token = |id, logprob: Option<f32>| {
        Object::new()
            .with("token", name(tokenizer, id))
            .with("logprob", logprob.map(exact))
            .with("bytes", tokenizer.bytes(id))
    };
    let entry = |score: &Score| {
        let top = score.top.iter().map(|&(id, logprob)| token(id, Some(logprob)));
        token(score.id, score.logprob).with_list("top_logprobs", top)
    };
    Object::new().with_list("content", scores.iter().map(entry)).with("refusal", ())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_probability_survives_json_exactly() {
        for bits in (0x8000_0000..0xff80_0000_u32).step_by(104_729) {
            let text = serde_json::to_string(&exact(f32::from_bits(bits))).unwrap();
            assert_eq!(text.parse::<f64>().unwrap(), f64::from(f32::from_bits(bits)));
        }
        assert!(exact(f32::NEG_INFINITY).is_finite());
    }
}
