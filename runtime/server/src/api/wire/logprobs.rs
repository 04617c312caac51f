//! Log-probabilities, in the shapes that OpenAI and vLLM give them.

use std::borrow::Cow;

use plimsoll_text::Tokenizer;
use serde::{Serialize, Serializer};

use super::object::Object;
use crate::api::run::Score;

/// JSON readers make doubles, so a value is written as the double that equals it exactly. JSON has
/// no infinity.
pub(in crate::api) fn exact(logprob: f32) -> f64 {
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
pub(in crate::api) struct Each<I>(pub I);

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

pub(in crate::api) fn for_completion(scores: &[Score], tokenizer: &Tokenizer) -> Object {
    let scores = scores.iter();
    Object::new()
        .with("tokens", Each(scores.clone().map(|score| name(tokenizer, score.id))))
        .with("token_logprobs", Each(scores.clone().map(|score| score.logprob.map(exact))))
        .with("top_logprobs", Each(scores.clone().map(|score| Alternatives(score, tokenizer))))
        .with("text_offset", Each(scores.map(|score| score.offset)))
}

pub(in crate::api) fn for_chat(
    scores: &[Score],
    tokenizer: &Tokenizer,
) -> impl Iterator<Item = Object> {
    let token = move |id, logprob: Option<f32>| {
        Object::new()
            .with("token", name(tokenizer, id))
            .with("logprob", logprob.map(exact))
            .with("bytes", tokenizer.bytes(id))
    };
    scores.iter().map(move |score| {
        let top = score.top.iter().map(|&(id, logprob)| token(id, Some(logprob)));
        token(score.id, score.logprob).with_list("top_logprobs", top)
    })
}

/// One position of `prompt_logprobs`: the prompt's token, then the likeliest others, by id.
struct Ranked<'a>(&'a Score, &'a Tokenizer);

#[derive(Serialize)]
struct Rank<'a> {
    logprob: f64,
    /// From one. The engine ranks only the likeliest.
    rank: Option<usize>,
    decoded_token: Cow<'a, str>,
}

impl Serialize for Ranked<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Ranked(score, tokenizer) = *self;
        let Some(logprob) = score.logprob else { return serializer.serialize_none() };
        let others = score.top.iter().copied().filter(|&(id, _)| id != score.id);
        serializer.collect_map([(score.id, logprob)].into_iter().chain(others).map(
            |(id, logprob)| {
                let rank = score.top.iter().position(|top| top.0 == id).map(|place| place + 1);
                (id, Rank { logprob: exact(logprob), rank, decoded_token: name(tokenizer, id) })
            },
        ))
    }
}

pub(in crate::api) fn for_prompt<'a>(
    scores: &'a [Score],
    tokenizer: &'a Tokenizer,
) -> impl Serialize {
    Each(scores.iter().map(move |score| Ranked(score, tokenizer)))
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
