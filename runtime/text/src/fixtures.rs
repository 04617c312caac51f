//! Small checkpoints and helpers for this crate's tests.

use std::fs;
use std::path::Path;

use proptest::prelude::Strategy;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::vocabulary::byte_of;
use crate::{Chat, Delta, Detokenizer, Formats, Grammar, Options, ReplyParser, Text, Tool};

pub const WINDOW: usize = 4_096;

/// More than the tokenizers have, as in real models.
pub const VOCAB: u32 = 300;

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
        Checkpoint::with_added(added, &[])
    }

    pub fn with_special(markers: &[&str]) -> Checkpoint {
        Checkpoint::with_added(&[], markers)
    }

    fn with_added(added: &[&str], special: &[&str]) -> Checkpoint {
        let bytes = ('!'..='\u{143}').filter(|&c| byte_of(c).is_some_and(|byte| byte != 4));
        let words = bytes.map(String::from).chain(["ab", "Ġa", "ĊĊ", "\":"].map(String::from));
        let special = ["<|im_start|>", "<|im_end|>", "<|user|>"].iter().chain(special);
        let special = special.map(|marker| token(marker, true));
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
    /// white space around it, and two spaces are an added word.
    pub fn byte_fallback() -> Checkpoint {
        let pieces = ["<unk>", "<s>", "▁", "a", "b", "▁a", "<", "s", ">", "<s"].map(String::from);
        let words = pieces.into_iter().chain((0..=255).map(|byte| format!("<0x{byte:02X}>")));
        let mut end = token("<e>", true);
        (end["lstrip"], end["rstrip"]) = (true.into(), true.into());
        let sequence = json!({"Sequence": {"id": "A", "type_id": 0}});
        let tokenizer = json!({
            "added_tokens": [token("<unk>", true), token("<s>", true), end, token("▁▁", false)],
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

    pub fn load_as(&self, formats: Formats) -> Text {
        Text::load_with(self.path(), &Options::default(), formats, true).unwrap()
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

pub fn allowed(grammar: &mut Grammar) -> Vec<u32> {
    let mut mask = vec![0; VOCAB.div_ceil(32) as usize];
    grammar.mask(&mut mask).unwrap();
    (0..mask.len() as u32 * 32).filter(|id| mask[*id as usize / 32] >> (id % 32) & 1 == 1).collect()
}

/// Whether the masks allow this reply, and then its end.
pub fn follows(text: &Text, mut grammar: Grammar, reply: &[u32]) -> bool {
    let follows = |id: &u32| allowed(&mut grammar).contains(id) && grammar.accept(*id).is_ok();
    reply.iter().all(follows) && allowed(&mut grammar).contains(&text.defaults.eos[0])
}

/// A reply as a server reads it. Its text is held back until `cuts` lets it go after some token.
pub fn read(
    text: &Text,
    mut parser: ReplyParser,
    reply: &[u32],
    shows_special: bool,
    mut cuts: impl FnMut(u32) -> bool,
) -> Delta {
    let plain = Detokenizer::continuation();
    let mut detokenizer = if shows_special { plain.with_special() } else { plain };
    let (mut held, mut delta) = (String::new(), Delta::default());
    for &id in reply {
        let before = held.len();
        detokenizer.push(&text.tokenizer, id, &mut held);
        parser.note(id, &held[before..]);
        if cuts(id) {
            parser.push(&std::mem::take(&mut held), &mut delta);
        }
    }
    parser.push(&held, &mut delta);
    parser.finish(&mut delta);
    delta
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
