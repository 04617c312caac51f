//! Takes typed fields out of a JSON object, naming the field in every error.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde_json::{Map, Value};

use crate::api::error::ApiError;

/// Fields that cannot change an answer.
const INERT: &[&str] = &[
    "user",
    "metadata",
    "client_metadata",
    "custom_labels",
    "store",
    "storage_routing",
    "service_tier",
    "safety_identifier",
    "session_id",
    "routing_key",
    "cache_control",
    "cache_prompt",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "prediction",
    "request_id",
    "rid",
    "priority",
    "guided_decoding_backend",
    "spaces_between_special_tokens",
    "stream_interval",
    "verbosity",
    // A gateway's hand-off fields, in the dialect that this server does not use.
    "bootstrap_host",
    "bootstrap_port",
    "bootstrap_room",
];

/// Options that are not implemented, with the JSON of a value that asks for nothing. Clients and
/// gateways fill these in unasked.
const NEUTRAL: &[(&str, &str)] = &[
    ("add_special_tokens", "false"),
    ("background", "false"),
    ("bad_words", "[]"),
    ("best_of", "1"),
    ("continue_final_message", "false"),
    ("custom_params", "{}"),
    ("disable_additional_properties", "false"),
    ("disable_any_whitespace", "false"),
    ("echo", "false"),
    ("function_call", r#""none""#),
    ("functions", "[]"),
    ("include_reasoning", "true"),
    ("include_stop_str_in_output", "false"),
    ("length_penalty", "1"),
    ("length_penalty", "1.0"),
    ("modalities", r#"["text"]"#),
    ("mode", r#""standard""#),
    ("no_stop_trim", "false"),
    ("raw", "false"),
    ("return_bytes", "false"),
    ("return_entropy", "false"),
    ("return_hidden_states", "false"),
    ("return_prompt_token_ids", "false"),
    ("return_routed_experts", "false"),
    ("return_token_ids", "false"),
    ("return_token_strs", "false"),
    ("return_tokens_as_token_ids", "false"),
    ("separate_reasoning", "true"),
    ("stop_regex", "[]"),
    ("stream_reasoning", "true"),
    ("suffix", r#""""#),
    ("top_logprobs", "0"),
    ("use_beam_search", "false"),
];

/// Where clients put what is not text, other than among a message's parts.
const MEDIA: [&str; 9] = [
    "audio",
    "audio_data",
    "audios",
    "image",
    "image_data",
    "images",
    "video",
    "video_data",
    "videos",
];

/// The fields of an object that nobody has taken yet. A `null` counts as absent.
pub(in crate::api) struct Fields {
    /// Where the object is, such as `messages[2]`; empty for the body itself.
    path: String,
    map: Map<String, Value>,
    /// What the client called each field that was renamed.
    renamed: Vec<(&'static str, &'static str)>,
}

/// A type that a field may have.
pub(in crate::api) trait Field: Sized {
    fn expected() -> String;
    fn from_json(value: Value) -> Option<Self>;
}

impl Fields {
    pub fn top(map: Map<String, Value>) -> Fields {
        Fields { path: String::new(), map, renamed: Vec::new() }
    }

    /// The fields of `value`, which is at `path`.
    pub fn at(path: String, value: Value) -> Result<Fields, ApiError> {
        match value {
            Value::Object(map) => Ok(Fields { path, ..Fields::top(map) }),
            _ => Err(ApiError::invalid(&path, "must be an object")),
        }
    }

    /// A field's full name.
    pub fn param(&self, name: &str) -> String {
        let name = self.renamed.iter().find(|(ours, _)| *ours == name).map_or(name, |it| it.1);
        if self.path.is_empty() { name.into() } else { format!("{}.{name}", self.path) }
    }

    pub fn invalid(&self, name: &str, complaint: impl Display) -> ApiError {
        ApiError::invalid(&self.param(name), complaint)
    }

    pub fn has(&self, name: &str) -> bool {
        self.map.get(name).is_some_and(|value| !value.is_null())
    }

    pub fn peek(&self, name: &str) -> Option<&Value> {
        self.map.get(name)
    }

    /// Lets a field be taken under the name that the shared readers know. Errors keep the client's.
    pub fn rename(&mut self, theirs: &'static str, ours: &'static str) -> Result<(), ApiError> {
        let Some(value) = self.take::<Value>(theirs)? else { return Ok(()) };
        if self.has(ours) && self.map[ours] != value {
            return Err(self.invalid(theirs, format!("contradicts `{}`", self.param(ours))));
        }
        self.map.insert(ours.into(), value);
        self.renamed.push((ours, theirs));
        Ok(())
    }

    /// Lets a list of equal values, one for each prompt, be taken as the one value.
    pub fn fold_equal(&mut self, name: &str) -> Result<(), ApiError> {
        let Some(Value::Array(each)) = self.map.get(name) else { return Ok(()) };
        let first = each.first().filter(|first| each.iter().all(|other| other == *first)).cloned();
        self.map[name] = first.ok_or_else(|| self.invalid(name, "must be the same for all"))?;
        Ok(())
    }

    /// Accepts fields that cannot change an answer.
    pub fn pass_over(&mut self, names: &[&str]) {
        names.iter().for_each(|name| _ = self.map.swap_remove(*name));
    }

    /// Whatever has not been taken.
    pub fn into_rest(self) -> Value {
        self.map.into()
    }

    pub fn take<T: Field>(&mut self, name: &str) -> Result<Option<T>, ApiError> {
        let value = self.map.swap_remove(name).filter(|value| !value.is_null());
        let wrong = || self.invalid(name, format!("must be {}", T::expected()));
        value.map(|value| T::from_json(value).ok_or_else(wrong)).transpose()
    }

    pub fn require<T: Field>(&mut self, name: &str) -> Result<T, ApiError> {
        self.take(name)?.ok_or_else(|| {
            let param = self.param(name);
            ApiError::bad_request(
                "missing_required_parameter",
                &param,
                format!("`{param}` is required"),
            )
        })
    }

    pub fn within<T: Field + PartialOrd + Display>(
        &mut self,
        name: &str,
        range: RangeInclusive<T>,
    ) -> Result<Option<T>, ApiError> {
        match self.take::<T>(name)? {
            Some(value) if !range.contains(&value) => {
                let (low, high) = range.into_inner();
                Err(self.invalid(name, format!("must be from {low} to {high}, not {value}")))
            }
            value => Ok(value),
        }
    }

    /// A field that is an object.
    pub fn object(&mut self, name: &str) -> Result<Option<Fields>, ApiError> {
        self.take(name)?.map(|value| Fields::at(self.param(name), value)).transpose()
    }

    /// Refuses images, audio and video.
    pub fn refuse_media(&self) -> Result<(), ApiError> {
        let is_given = |name: &&str| self.has(name) && self.map[*name] != Value::Array(Vec::new());
        let Some(param) = MEDIA.into_iter().find(is_given).map(|name| self.param(name)) else {
            return Ok(());
        };
        let message = format!("`{param}` is not supported: this model reads only text");
        Err(ApiError::bad_request("unsupported_parameter", &param, message))
    }

    /// Refuses any field that is left and could have changed the answer.
    pub fn finish(self) -> Result<(), ApiError> {
        self.refuse_media()?;
        for (name, value) in &self.map {
            if value.is_null() || INERT.contains(&name.as_str()) {
                continue;
            }
            let mut neutral =
                NEUTRAL.iter().filter(|(known, _)| known == name).map(|known| known.1);
            let (param, given) = (self.param(name), value.to_string());
            let message = match neutral.clone().next() {
                Some(_) if neutral.any(|json| json == given) => continue,
                Some(json) => format!("`{param}` is not supported here, unless it is {json}"),
                None => format!("`{param}` is not a parameter that this route supports"),
            };
            return Err(ApiError::bad_request("unsupported_parameter", &param, message));
        }
        Ok(())
    }
}

macro_rules! field {
    ($type:ty, $expected:literal, |$value:ident| $read:expr) => {
        impl Field for $type {
            fn expected() -> String {
                $expected.into()
            }

            fn from_json($value: Value) -> Option<Self> {
                $read
            }
        }
    };
}

field!(Value, "JSON", |value| Some(value));
field!(bool, "true or false", |value| value.as_bool());
field!(f64, "a number", |value| value.as_f64());
field!(i128, "a whole number", |value| whole(&value));
field!(u32, "a whole number from 0 to 4294967295", |value| whole(&value)?.try_into().ok());
field!(String, "a string", |value| match value {
    Value::String(text) => Some(text),
    _ => None,
});
field!(Map<String, Value>, "an object", |value| match value {
    Value::Object(map) => Some(map),
    _ => None,
});

/// Some languages can only write `16` as `16.0`.
fn whole(value: &Value) -> Option<i128> {
    let number = value.as_number()?;
    let exact = |float: &f64| float.fract() == 0.0 && float.abs() <= (1_u64 << 53) as f64;
    number.as_i128().or_else(|| number.as_f64().filter(exact).map(|float| float as i128))
}

impl<T: Field> Field for Vec<T> {
    fn expected() -> String {
        format!("a list, with each item {}", T::expected())
    }

    fn from_json(value: Value) -> Option<Self> {
        let Value::Array(items) = value else { return None };
        items.into_iter().map(T::from_json).collect()
    }
}
