//! How a prompt's replies are chosen, and where they end.

use plimsoll_engine::Sampling;
use plimsoll_engine::step::MAX_TOP;
use plimsoll_text::Stops;
use serde_json::{Map, Value};

use super::fields::Field;
use super::{Fields, Model, Prompt};
use crate::api::error::ApiError;
use crate::api::limits;

/// Where routes differ.
pub(in crate::api) struct Conventions {
    /// `None` leaves the default to the checkpoint.
    pub temperature: Option<f32>,
    pub max_temperature: f64,
    /// The default limit on a reply; `None` leaves it to the checkpoint, then to the window.
    pub max_tokens: Option<u32>,
    pub min_max_tokens: u32,
}

impl Conventions {
    pub const CHAT: Conventions = Conventions {
        temperature: None,
        max_temperature: 2.0,
        max_tokens: None,
        min_max_tokens: 1,
    };
}

pub(in crate::api) struct Decoding {
    pub n: u32,
    /// The client's limit on a reply, which must fit the window.
    pub asked_tokens: Option<u32>,
    /// The limit otherwise, which is lowered to fit.
    pub default_tokens: u32,
    /// No stop counts until the reply has this many tokens.
    pub min_tokens: u32,
    /// Its `seed` and `choice` are set for each sequence.
    pub sampling: Sampling,
    pub seed: Option<u64>,
    pub stops: Stops,
    pub stop_bytes: usize,
    pub stop_tokens: Vec<u32>,
    /// The text has the stop that ended it, and special tokens' markers.
    pub keeps_stop: bool,
    pub special_tokens: bool,
}

impl Decoding {
    pub fn read(
        fields: &mut Fields,
        model: &Model,
        conventions: &Conventions,
    ) -> Result<Decoding, ApiError> {
        // SGLang's and llama.cpp's names.
        fields.rename("no_stop_trim", "include_stop_str_in_output")?;
        fields.rename("repeat_penalty", "repetition_penalty")?;
        let lengths = conventions.min_max_tokens..=u32::MAX;
        let older = fields.within("max_tokens", lengths.clone())?;
        let stops = stops(fields)?;
        let seeds = i128::from(i64::MIN)..=i128::from(u64::MAX);
        let default_tokens = conventions.max_tokens.or(model.text.defaults.max_tokens);
        Ok(Decoding {
            n: fields.within("n", 1..=limits::N)?.unwrap_or(1),
            asked_tokens: fields.within("max_completion_tokens", lengths)?.or(older),
            default_tokens: default_tokens.unwrap_or(u32::MAX),
            min_tokens: fields.take("min_tokens")?.unwrap_or(0),
            sampling: sampling(fields, model, conventions)?,
            seed: fields.within("seed", seeds)?.map(|seed| seed as u64),
            stops: Stops::new(&stops),
            stop_bytes: stops.iter().map(String::len).sum(),
            stop_tokens: stop_tokens(fields, model)?,
            keeps_stop: fields.take("include_stop_str_in_output")?.unwrap_or(false),
            special_tokens: !fields.take("skip_special_tokens")?.unwrap_or(true),
        })
    }

    /// The longest reply to this prompt, where `room` tokens are free for both. A prompt that
    /// leaves no room still asks for one token, so that admission refuses it.
    pub fn max_tokens(&self, prompt: &Prompt, room: usize) -> u32 {
        let left = u32::try_from(room.saturating_sub(prompt.ids.len())).unwrap_or(u32::MAX);
        self.asked_tokens.unwrap_or(self.default_tokens.min(left).max(1))
    }
}

fn sampling(
    fields: &mut Fields,
    model: &Model,
    conventions: &Conventions,
) -> Result<Sampling, ApiError> {
    let defaults = &model.text.defaults;
    let mut number = |name, range, default: Option<f32>, otherwise| {
        let given: Option<f64> = fields.within(name, range)?;
        Ok::<f32, ApiError>(given.map(|value| value as f32).or(default).unwrap_or(otherwise))
    };
    let temperature = conventions.temperature.or(defaults.temperature);
    let temperature = number("temperature", 0.0..=conventions.max_temperature, temperature, 1.0)?;
    Ok(Sampling {
        temperature: if temperature.is_normal() { temperature } else { 0.0 },
        // At zero, as just above it, only the likeliest token is kept.
        top_p: number("top_p", 0.0..=1.0, defaults.top_p, 1.0)?.max(f32::MIN_POSITIVE),
        min_p: number("min_p", 0.0..=1.0, defaults.min_p, 0.0)?,
        presence_penalty: number("presence_penalty", -2.0..=2.0, None, 0.0)?,
        frequency_penalty: number("frequency_penalty", -2.0..=2.0, None, 0.0)?,
        repetition_penalty: number(
            "repetition_penalty",
            0.01..=100.0,
            defaults.repetition_penalty,
            1.0,
        )?,
        // Both -1 and 0 mean no limit.
        top_k: match fields.within("top_k", -1..=i128::from(u32::MAX))? {
            Some(given) => given.max(0) as u32,
            None => defaults.top_k.unwrap_or(0),
        },
        logit_bias: logit_bias(fields)?,
        ..Sampling::default()
    })
}

fn logit_bias(fields: &mut Fields) -> Result<Vec<(u32, f32)>, ApiError> {
    let biases: Map<String, Value> = fields.take("logit_bias")?.unwrap_or_default();
    if biases.len() > limits::LOGIT_BIASES {
        let limit = limits::LOGIT_BIASES;
        return Err(fields.invalid("logit_bias", format!("may name at most {limit} tokens")));
    }
    let entry = |(token, bias): (&String, &Value)| {
        let bias = bias.as_f64().filter(|bias| bias.abs() <= 100.0)?;
        Some((token.parse().ok()?, bias as f32))
    };
    let entries: Option<_> = biases.iter().map(entry).collect();
    entries.ok_or_else(|| {
        fields.invalid("logit_bias", "must map token ids to numbers from -100 to 100")
    })
}

fn stops(fields: &mut Fields) -> Result<Vec<String>, ApiError> {
    let strings = match fields.take("stop")? {
        None => Some(Vec::new()),
        Some(Value::String(single)) => Some(vec![single]),
        Some(list) => Vec::<String>::from_json(list),
    };
    let fits = |stop: &String| stop.len() <= limits::STOP_BYTES;
    match strings.filter(|all| all.len() <= limits::STOPS && all.iter().all(fits)) {
        Some(strings) => Ok(strings),
        None => {
            let (count, bytes) = (limits::STOPS, limits::STOP_BYTES);
            let complaint =
                format!("must be a string or up to {count} strings, of at most {bytes} bytes each");
            Err(fields.invalid("stop", complaint))
        }
    }
}

fn stop_tokens(fields: &mut Fields, model: &Model) -> Result<Vec<u32>, ApiError> {
    let mut tokens: Vec<u32> = fields.take("stop_token_ids")?.unwrap_or_default();
    if tokens.len() > limits::STOPS {
        let limit = limits::STOPS;
        return Err(fields.invalid("stop_token_ids", format!("may hold at most {limit} tokens")));
    }
    if !fields.take("ignore_eos")?.unwrap_or(false) {
        tokens.extend(model.text.defaults.eos.iter().filter(|&&token| token < model.vocab));
    }
    Ok(tokens)
}

/// A number of alternatives to report with each log-probability.
pub(in crate::api) fn alternatives(
    fields: &mut Fields,
    name: &str,
) -> Result<Option<u8>, ApiError> {
    Ok(fields.within(name, 0..=MAX_TOP as u32)?.map(|count| count as u8))
}
