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

/// Read too, where a checkpoint has a template for conversations with tools.
const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";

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
    tool_template: Option<String>,
    template_json: Value,
    generation: Value,
    model: Value,
}

impl Files {
    pub fn read(folder: &Path, tool_file: bool) -> Result<Files, LoadError> {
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
            tokenizer: text(tokenizer)?
                .ok_or_else(|| failed(tokenizer, missing_tokenizer(folder)))?,
            tokenizer_config: json(config)?,
            special_tokens_map: json(special)?,
            template: text(template)?,
            tool_template: if tool_file { text(TOOL_TEMPLATE)? } else { None },
            template_json: json(template_json)?,
            generation: json(generation)?,
            model: json(model)?,
        })
    }

    /// The default template and the one for tools. Files of their own win over the JSON files.
    pub fn chat_templates(&self) -> [Option<String>; 2] {
        let listed = |name: &str| {
            let within = |file: &Value| {
                let entry = match &file["chat_template"] {
                    Value::Array(all) => &all.iter().find(|one| one["name"] == name)?["template"],
                    Value::Object(all) => all.get(name)?,
                    single => Some(single).filter(|_| name == "default")?,
                };
                entry.as_str().map(str::to_owned)
            };
            let found = within(&self.template_json).or_else(|| within(&self.tokenizer_config));
            found.filter(|_| self.template.is_none())
        };
        [(&self.template, "default"), (&self.tool_template, "tool_use")]
            .map(|(own, name)| own.clone().or_else(|| listed(name)))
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
            Value::Null if self.model["eos_token_id"].is_null() => {
                ("config.json", &self.model["text_config"]["eos_token_id"])
            }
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

/// Why there is no `tokenizer.json`, and how to make one from what there is.
fn missing_tokenizer(folder: &Path) -> String {
    let config = fs::read_to_string(folder.join("tokenizer_config.json")).unwrap_or_default();
    let is_tiktoken = folder.join("tiktoken.model").exists() || config.contains("TikToken");
    let recipe = match is_tiktoken {
        true => {
            "transformers.integrations.tiktoken.convert_tiktoken_to_fast(tokenizer.model, FOLDER)"
        }
        false => "tokenizer.save_pretrained(FOLDER)",
    };
    format!(
        "no such file, and no other form of tokenizer is read. Load the checkpoint's tokenizer \
         with transformers' AutoTokenizer, write the file with `{recipe}`, and put it in the \
         folder that --weights names"
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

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
    fn a_conversation_with_tools_takes_the_template_for_them_if_its_calls_can_be_read() {
        let own = "<tool_call> {{ tools[0].function.name }}";
        let listed = |tool_use| {
            let named = [("default", "{{ messages | length }} plain"), ("tool_use", tool_use)];
            let list = named.map(|(name, source)| json!({"name": name, "template": source}));
            let config = json!({ "chat_template": list }).to_string();
            Checkpoint::byte_level().with("tokenizer_config.json", &config)
        };
        let chat = Chat { tools: vec![fixtures::tool("clock", json!({}))], ..Chat::user("x") };
        let said = |text: Text| [&Chat::user("x"), &chat].map(|it| fixtures::rendered(&text, it));
        let own = format!("{{% if tools %}}{own}{{% endif %}}");
        assert_eq!(said(listed(&own).load()), ["1 plain", "<tool_call> clock"]);
        assert_eq!(said(listed(&own).load_with("flag")), ["flag", "flag"]);
        // The second message is the system prompt that offers the tools.
        assert_eq!(said(listed("Action: {{ tools }}").load()), ["1 plain", "2 plain"]);
        assert_eq!(said(listed("{% if %}").load()), ["1 plain", "2 plain"]);
        let needy = "{{ raise_exception('') if not tools }}<tool_call> {{ tools[0].function.name }} \
            {{ messages | length }}";
        let twice = Chat { messages: [&chat.messages[..]; 2].concat(), ..chat.clone() };
        assert_eq!(fixtures::rendered(&listed(needy).load(), &twice), "<tool_call> clock 2");

        let filed = listed(&own).with("chat_template.jinja", "file");
        assert_eq!(said(filed.load()), ["file", "file"]);
        std::fs::create_dir(filed.path().join("additional_chat_templates")).unwrap();
        assert_eq!(
            said(filed.with(super::TOOL_TEMPLATE, &own).load()),
            ["file", "<tool_call> clock"]
        );
    }

    #[test]
    fn a_multimodal_checkpoints_end_token_is_its_text_models() {
        let config = r#"{"text_config": {"eos_token_id": [5]}}"#;
        assert_eq!(Checkpoint::byte_level().with("config.json", config).load().defaults.eos[0], 5);
    }

    #[test]
    fn a_checkpoint_without_a_tokenizer_file_is_told_how_to_make_one() {
        let checkpoint = Checkpoint::byte_level();
        std::fs::remove_file(checkpoint.path().join("tokenizer.json")).unwrap();
        let error = |it: &Checkpoint| Text::load(it.path(), &Options::default()).err().unwrap();
        assert!(error(&checkpoint).to_string().contains("save_pretrained"));
        let config = r#"{"tokenizer_class": "TikTokenTokenizer"}"#;
        let checkpoint = checkpoint.with("tokenizer_config.json", config);
        assert!(error(&checkpoint).to_string().contains("convert_tiktoken_to_fast"));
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
