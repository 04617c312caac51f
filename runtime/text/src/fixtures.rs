//! Small checkpoints and helpers for this crate's tests.

use std::fs;
use std::path::Path;

use proptest::prelude::Strategy;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::vocabulary::byte_of;
use crate::{Chat, Options, Text, Tool};

pub const WINDOW: usize = 4_096;

/// ChatML, with no place for tools.
pub const PLAIN: &str = "{% for m in messages %}\
    {{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// A checkpoint's text files, in a temporary folder.
pub struct Checkpoint(TempDir);

impl Checkpoint {
    /// Every byte but 0x04 has a token. `<b>` is an added word, and `<think>` is unmarked markup.
    pub fn byte_level() -> Checkpoint {
        Checkpoint::byte_level_with(&["<think>", "</think>", "<tool_call>", "</tool_call>", "<b>"])
    }

    pub fn byte_level_with(added: &[&str]) -> Checkpoint {
        let bytes = ('!'..='\u{143}').filter(|&c| byte_of(c).is_some_and(|byte| byte != 4));
        let words = bytes.map(String::from).chain(["ab", "Ġa", "ĊĊ", "\":"].map(String::from));
        let special = ["<|im_start|>", "<|im_end|>", "<|user|>"].map(|marker| token(marker, true));
        let added: Vec<Value> =
            added.iter().map(|marker| token(marker, false)).chain(special).collect();
        let stage = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
        let merges = json!([["a", "b"], ["Ġ", "a"], ["Ċ", "Ċ"], ["\"", ":"]]);
        let tokenizer = json!({
            "added_tokens": added,
            "normalizer": {"type": "NFC"},
            "pre_tokenizer": stage,
            "decoder": stage,
            "model": {"type": "BPE", "vocab": numbered(words), "merges": merges},
        });
        Checkpoint::of(tokenizer, json!({"eos_token": "<|im_end|>", "chat_template": PLAIN}))
    }

    /// As SentencePiece's: a space and `<s>` go first, and merges can reach `<s>`. `<e>` absorbs the
    /// white space around it.
    pub fn byte_fallback() -> Checkpoint {
        let pieces = ["<unk>", "<s>", "▁", "a", "b", "▁a", "<", "s", ">", "<s"].map(String::from);
        let words = pieces.into_iter().chain((0..=255).map(|byte| format!("<0x{byte:02X}>")));
        let mut end = token("<e>", true);
        (end["lstrip"], end["rstrip"]) = (true.into(), true.into());
        let sequence = json!({"Sequence": {"id": "A", "type_id": 0}});
        let tokenizer = json!({
            "added_tokens": [token("<unk>", true), token("<s>", true), end],
            "pre_tokenizer":
                {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
            "post_processor": {
                "type": "TemplateProcessing",
                "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, sequence],
                "pair": [sequence, {"Sequence": {"id": "B", "type_id": 1}}],
                "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
            },
            "decoder": {"type": "Sequence", "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ]},
            "model": {
                "type": "BPE",
                "byte_fallback": true,
                "unk_token": "<unk>",
                "vocab": numbered(words),
                "merges": [["▁", "a"], ["<", "s"], ["<s", ">"]],
            },
        });
        let template = "{% for m in messages %}{{ bos_token + m.content + eos_token }}{% endfor %}";
        let config =
            json!({"bos_token": {"content": "<s>"}, "eos_token": "<e>", "chat_template": template});
        Checkpoint::of(tokenizer, config)
    }

    fn of(tokenizer: Value, config: Value) -> Checkpoint {
        Checkpoint(TempDir::new().unwrap())
            .with("tokenizer.json", &tokenizer.to_string())
            .with("tokenizer_config.json", &config.to_string())
    }

    pub fn with(self, file: &str, contents: &str) -> Checkpoint {
        fs::write(self.path().join(file), contents).unwrap();
        self
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn load(&self) -> Text {
        Text::load(self.path(), &Options::default()).unwrap()
    }

    pub fn load_with(&self, template: &str) -> Text {
        let options = Options { chat_template: Some(template.into()), ..Options::default() };
        Text::load(self.path(), &options).unwrap()
    }

    /// The `tokenizers` crate's own pipeline, which transformers uses.
    pub fn reference(&self) -> tokenizers::Tokenizer {
        tokenizers::Tokenizer::from_file(self.path().join("tokenizer.json")).unwrap()
    }
}

fn numbered(words: impl Iterator<Item = String>) -> Map<String, Value> {
    words.enumerate().map(|(id, word)| (word, id.into())).collect()
}

fn token(content: &str, special: bool) -> Value {
    json!({
        "id": 0, "content": content, "special": special,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    })
}

pub fn tool(name: &str, parameters: Value) -> Tool {
    let function = json!({"name": name, "parameters": parameters});
    Tool { name: name.into(), definition: json!({"type": "function", "function": function}) }
}

/// The prompt as the model reads it.
pub fn rendered(text: &Text, chat: &Chat) -> String {
    text.tokenizer.decode(&text.encode_chat(chat, WINDOW).unwrap())
}

/// Runs a property on the same cases every time.
pub fn check<S: Strategy>(strategy: S, property: impl Fn(S::Value)) {
    let config =
        Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(config).run(&strategy, |value| {
        property(value);
        Ok(())
    });
    outcome.unwrap();
}

/// Texts made of these pieces.
pub fn joined(pieces: &'static [&'static str], most: usize) -> impl Strategy<Value = String> {
    proptest::collection::vec(proptest::sample::select(pieces), 0..most)
        .prop_map(|all| all.concat())
}
