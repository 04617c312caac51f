//! A checkpoint's text files, and the settings in them.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use crate::{LoadError, Tokenizer};

/// The files that are read from a checkpoint folder.
pub const FILES: [&str; 7] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "config.json",
];

/// The variables through which a template names special tokens.
pub(crate) const SPECIAL_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// What the checkpoint recommends, for requests that do not say.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Defaults {
    /// The tokens that end a reply, in ascending order.
    #[serde(skip)]
    pub eos: Vec<u32>,
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub top_k: Option<u32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    #[serde(rename = "max_new_tokens")]
    pub max_tokens: Option<u32>,
}

/// The files' contents. A JSON file that is absent is `null`.
pub(crate) struct Files {
    pub tokenizer: String,
    tokenizer_config: Value,
    special_tokens_map: Value,
    template: Option<String>,
    template_json: Value,
    generation: Value,
    model: Value,
}

impl Files {
    pub fn read(folder: &Path) -> Result<Files, LoadError> {
        let failed = |name: &str, why: String| LoadError::new(folder.join(name).display(), why);
        let text = |name: &str| match fs::read_to_string(folder.join(name)) {
            Ok(text) => Ok(Some(text)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(failed(name, error.to_string())),
        };
        let json = |name: &str| match text(name)? {
            Some(text) => serde_json::from_str(text.trim_start_matches('\u{feff}'))
                .map_err(|error| failed(name, error.to_string())),
            None => Ok(Value::Null),
        };
        let [tokenizer, config, special, template, template_json, generation, model] = FILES;
        Ok(Files {
            tokenizer: text(tokenizer)?.ok_or_else(|| failed(tokenizer, "no such file".into()))?,
            tokenizer_config: json(config)?,
            special_tokens_map: json(special)?,
            template: text(template)?,
            template_json: json(template_json)?,
            generation: json(generation)?,
            model: json(model)?,
        })
    }

    /// A file of its own wins over `tokenizer_config.json`. Of several templates, the default.
    pub fn chat_template(&self) -> Option<String> {
        let within = |file: &Value| {
            let entry = match &file["chat_template"] {
                Value::Array(all) => &all.iter().find(|one| one["name"] == "default")?["template"],
                single => single,
            };
            entry.as_str().map(str::to_owned)
        };
        let own = self.template.clone().or_else(|| within(&self.template_json));
        own.or_else(|| within(&self.tokenizer_config))
    }

    /// Those of [`SPECIAL_NAMES`] that the checkpoint sets, with their markers.
    pub fn special_tokens(&self) -> Vec<(&'static str, String)> {
        let named = |name| Some((name, self.special_token(name)?.to_owned()));
        SPECIAL_NAMES.into_iter().filter_map(named).collect()
    }

    fn special_token(&self, name: &str) -> Option<&str> {
        [&self.tokenizer_config, &self.special_tokens_map]
            .into_iter()
            .find_map(|file| file[name].as_str().or(file[name]["content"].as_str()))
    }

    pub fn defaults(&self, tokenizer: &Tokenizer) -> Result<Defaults, LoadError> {
        let mut defaults = Option::<Defaults>::deserialize(&self.generation)
            .map_err(|error| LoadError::new("generation_config.json", error))?
            .unwrap_or_default();
        if self.generation["do_sample"] == false {
            defaults.temperature = Some(0.0);
        }
        let (file, listed) = match &self.generation["eos_token_id"] {
            Value::Null => ("config.json", &self.model["eos_token_id"]),
            listed => ("generation_config.json", listed),
        };
        defaults.eos = match listed {
            Value::Null => Ok(Vec::new()),
            Value::Array(_) => Vec::deserialize(listed),
            single => u32::deserialize(single).map(|id| vec![id]),
        }
        .map_err(|error| LoadError::new(file, format!("eos_token_id: {error}")))?;
        defaults.eos.extend(self.special_token("eos_token").and_then(|eos| tokenizer.id(eos)));
        defaults.eos.sort_unstable();
        defaults.eos.dedup();
        Ok(defaults)
    }
}

#[cfg(test)]
mod tests {
    use crate::fixtures::{self, Checkpoint};
    use crate::{Chat, Options, Text, TextError};

    #[test]
    fn generation_settings_become_defaults_and_every_end_token_counts() {
        let settings = r#"{"eos_token_id": [7, 3], "temperature": 0.6, "top_k": 20, "x": 1}"#;
        let text = Checkpoint::byte_level().with("generation_config.json", settings).load();
        assert_eq!(text.defaults.eos, [3, 7, text.tokenizer.id("<|im_end|>").unwrap()]);
        assert_eq!((text.defaults.temperature, text.defaults.top_k), (Some(0.6), Some(20)));

        let greedy = r#"{"do_sample": false, "temperature": 0.6}"#;
        let text = Checkpoint::byte_level().with("generation_config.json", greedy).load();
        assert_eq!(text.defaults.temperature, Some(0.0));
    }

    #[test]
    fn an_override_beats_the_template_file_which_beats_the_config() {
        let listed = r#"{"chat_template": [{"name": "default", "template": "config"}]}"#;
        let said = |text: Text| fixtures::rendered(&text, &Chat::user("x"));
        let checkpoint = Checkpoint::byte_level().with("tokenizer_config.json", listed);
        assert_eq!(said(checkpoint.load()), "config");
        let checkpoint = checkpoint.with("chat_template.jinja", "file");
        assert_eq!(said(checkpoint.load()), "file");
        assert_eq!(said(checkpoint.load_with("flag")), "flag");

        let bare = Checkpoint::byte_level().with("tokenizer_config.json", "{}").load();
        assert_eq!(bare.encode_chat(&Chat::user("x"), 99), Err(TextError::NoTemplate));
    }

    #[test]
    fn a_bad_file_is_named() {
        for (file, contents, cause) in [
            ("tokenizer.json", "{", "tokenizer.json"),
            ("tokenizer_config.json", "[1,", "tokenizer_config.json"),
            ("generation_config.json", r#"{"eos_token_id": -1}"#, "eos_token_id"),
            ("generation_config.json", r#"{"top_p": "high"}"#, "generation_config.json"),
            ("chat_template.jinja", "{% if %}", "chat template"),
        ] {
            let checkpoint = Checkpoint::byte_level().with(file, contents);
            let error = Text::load(checkpoint.path(), &Options::default()).err().unwrap();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}
