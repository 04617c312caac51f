//! The options that every generating route shares.

use plimsoll_engine::Sampling;
use plimsoll_text::Stops;
use serde_json::{Map, Value};

use super::fields::Field;
use super::{Fields, Model, Prompt};
use crate::api::error::ApiError;
use crate::api::limits;

/// Where routes differ.
pub(super) struct Conventions {
    /// `None` leaves the default to the checkpoint.
    pub temperature: Option<f32>,
    pub max_temperature: f64,
    /// The default limit on a reply; `None` leaves it to the checkpoint, then to the window.
    pub max_tokens: Option<u32>,
    pub min_max_tokens: u32,
}

/// How to generate, and what to report.
pub(in crate::api) struct Options {
    pub n: u32,
    /// The client's limit on a reply, which must fit the window.
    pub asked_tokens: Option<u32>,
    /// The limit otherwise, which is lowered to fit.
    default_tokens: u32,
    /// Never enforced, so it is refused unless the reply cannot be shorter.
    pub min_tokens: u32,
    /// Its `seed` and `choice` are set for each sequence.
    pub sampling: Sampling,
    pub seed: Option<u64>,
    pub stops: Stops,
    pub stop_bytes: usize,
    pub stop_tokens: Vec<u32>,
    pub cache_salt: Option<String>,
    /// A gateway's prefill-to-decode hand-off, as it arrived.
    pub kv_transfer_params: Option<Value>,

    pub stream: bool,
    pub stream_usage: bool,
    pub stream_padding: bool,
    pub echo: bool,
    /// The number of alternatives to report with each log-probability.
    pub logprobs: Option<u8>,
    pub token_ids: bool,
    pub special_tokens: bool,
}

impl Options {
    pub(super) fn read(
        fields: &mut Fields,
        model: &Model,
        conventions: &Conventions,
    ) -> Result<Options, ApiError> {
        let stream = fields.take("stream")?.unwrap_or(false);
        let (mut stream_usage, mut stream_padding) = (false, true);
        if let Some(mut options) = fields.object("stream_options")? {
            stream_usage = options.take("include_usage")?.unwrap_or(false);
            stream_padding = options.take("include_obfuscation")?.unwrap_or(true);
            options.finish()?;
        }

        let lengths = conventions.min_max_tokens..=u32::MAX;
        let older = fields.within("max_tokens", lengths.clone())?;
        let stops = stops(fields)?;
        let stop_tokens = stop_tokens(fields, model)?;
        let cache_salt: Option<String> = fields.take("cache_salt")?;
        if cache_salt.as_ref().is_some_and(|salt| salt.len() > limits::CACHE_SALT_BYTES) {
            let limit = limits::CACHE_SALT_BYTES;
            return Err(fields.invalid("cache_salt", format!("must be at most {limit} bytes")));
        }
        let seeds = i128::from(i64::MIN)..=i128::from(u64::MAX);
        let default_tokens = conventions.max_tokens.or(model.text.defaults.max_tokens);
        Ok(Options {
            n: fields.within("n", 1..=limits::N)?.unwrap_or(1),
            asked_tokens: fields.within("max_completion_tokens", lengths)?.or(older),
            default_tokens: default_tokens.unwrap_or(u32::MAX),
            min_tokens: fields.take("min_tokens")?.unwrap_or(0),
            sampling: sampling(fields, model, conventions)?,
            seed: fields.within("seed", seeds)?.map(|seed| seed as u64),
            stops: Stops::new(&stops),
            stop_bytes: stops.iter().map(String::len).sum(),
            stop_tokens,
            cache_salt,
            kv_transfer_params: fields.take("kv_transfer_params")?,
            stream,
            stream_usage,
            stream_padding,
            echo: false,
            logprobs: None,
            token_ids: fields.take("return_token_ids")?.unwrap_or(false),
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
    let fits = |stop: &String| (1..=limits::STOP_BYTES).contains(&stop.len());
    match strings.filter(|all| all.len() <= limits::STOPS && all.iter().all(fits)) {
        Some(strings) => Ok(strings),
        None => {
            let (count, bytes) = (limits::STOPS, limits::STOP_BYTES);
            let complaint =
                format!("must be a string or up to {count} strings, of 1 to {bytes} bytes each");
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
