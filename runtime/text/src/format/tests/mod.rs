//! Every format, through the tokenizer, the grammar and the parser together.

mod channels;
mod schemas;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::{Writer, spaced};
use crate::fixtures::{Checkpoint, WINDOW, allowed, check, follows, read, tool};
use crate::{
    Calls, Chat, Delta, Formats, Grammar, Message, Options, PastCall, Role, Shape, Text, Thinking,
    Tool, seal,
};

struct Sample {
    name: &'static str,
    /// The tokens that the family's tokenizer has for it.
    markers: &'static [&'static str],
    /// As the family's models write `f(s="a", n=1)` and then, if they can, `g()`.
    reply: &'static str,
}

const THINK: [&str; 2] = ["<think>", "</think>"];
const HARMONY: &[&str] = &[
    "<|start|>",
    "<|end|>",
    "<|channel|>",
    "<|message|>",
    "<|constrain|>",
    "<|call|>",
    "<|return|>",
];
const DEEPSEEK: &[&str] = &[
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁end｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁sep｜>",
];

const SAMPLES: [Sample; 13] = [
    Sample {
        name: "hermes",
        markers: &["<tool_call>", "</tool_call>"],
        reply: "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"n\": 1, \"s\": \"a\"}}\n</tool_call>\n\
            <tool_call>\n{\"name\": \"g\", \"arguments\": {}}\n</tool_call>",
    },
    Sample {
        name: "llama3",
        markers: &[],
        reply: r#"{"name": "f", "parameters": {"n": 1, "s": "a"}}; {"name": "g", "parameters": {}}"#,
    },
    Sample {
        name: "mistral_list",
        markers: &["[TOOL_CALLS]"],
        reply: "[TOOL_CALLS] [{\"name\": \"f\", \"arguments\": {\"n\": 1, \"s\": \"a\"}}, \
            {\"name\": \"g\", \"arguments\": {}}]",
    },
    Sample {
        name: "mistral",
        markers: &["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"],
        reply: r#"[TOOL_CALLS]f[ARGS]{"n": 1, "s": "a"}[TOOL_CALLS]g[CALL_ID]a1B2c3D4e[ARGS]{}"#,
    },
    Sample {
        name: "phi4_mini",
        markers: &["<|tool_call|>", "<|/tool_call|>", "<|tool|>", "<|/tool|>"],
        reply: "<|tool_call|>[{\"name\": \"f\", \"arguments\": {\"n\": 1, \"s\": \"a\"}}, \
            {\"name\": \"g\", \"arguments\": {}}]<|/tool_call|>",
    },
    Sample {
        name: "qwen3_coder",
        markers: &["<tool_call>", "</tool_call>"],
        reply: "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n<parameter=s>\na\n\
            </parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=g>\n</function>\n</tool_call>",
    },
    Sample {
        name: "glm",
        markers: &[
            "<tool_call>",
            "</tool_call>",
            "<arg_key>",
            "</arg_key>",
            "<arg_value>",
            "</arg_value>",
        ],
        reply: "<tool_call>f\n<arg_key>n</arg_key>\n<arg_value>1</arg_value>\n\
            <arg_key>s</arg_key><arg_value>a</arg_value></tool_call><tool_call>g</tool_call>",
    },
    Sample {
        name: "harmony",
        markers: HARMONY,
        reply: "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{\"n\":1,\"s\":\"a\"}",
    },
    Sample {
        name: "deepseek_v3",
        markers: DEEPSEEK,
        reply: "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n\
            {\"n\": 1, \"s\": \"a\"}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>g\n\
            ```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    },
    Sample {
        name: "deepseek_v31",
        markers: DEEPSEEK,
        reply: "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{\"n\": 1, \"s\": \"a\"}\
            <｜tool▁call▁end｜><｜tool▁call▁begin｜>g<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    },
    Sample {
        name: "deepseek_v32",
        markers: &["｜DSML｜"],
        reply: "<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"f\">\n\
            <｜DSML｜parameter name=\"n\" string=\"false\">1</｜DSML｜parameter>\n\
            <｜DSML｜parameter name=\"s\" string=\"true\">a</｜DSML｜parameter>\n</｜DSML｜invoke>\n\
            <｜DSML｜invoke name=\"g\">\n</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    },
    Sample {
        name: "kimi_k2",
        markers: &[
            "<|tool_calls_section_begin|>",
            "<|tool_calls_section_end|>",
            "<|tool_call_begin|>",
            "<|tool_call_end|>",
            "<|tool_call_argument_begin|>",
        ],
        reply: "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0\
            <|tool_call_argument_begin|>{\"n\": 1, \"s\": \"a\"}<|tool_call_end|><|tool_call_begin|>\
            functions.g:11<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
    },
    Sample {
        name: "gemma4",
        markers: &["<|tool_call>", "<tool_call|>", "<|\"|>", "<|tool_response>"],
        reply: "<|tool_call>call:f{n:1,s:<|\"|>a<|\"|>}<tool_call|><|tool_call>call:g{}<tool_call|>",
    },
];

impl Sample {
    /// A model whose markers are special tokens, and one that must spell them.
    fn models(&self) -> [Text; 2] {
        let reasoning = if self.name == "harmony" { "harmony" } else { "think" };
        let formats = Formats { tools: Some(self.name), reasoning: Some(reasoning) };
        [&[self.markers, &THINK].concat()[..], &[]]
            .map(|markers| Checkpoint::with_special(markers).load_as(formats))
    }

    fn calls(&self) -> Vec<(String, Value)> {
        let all = [("f".into(), json!({"n": 1, "s": "a"})), ("g".into(), json!({}))];
        all[..if self.name == "harmony" { 1 } else { 2 }].to_vec()
    }
}

fn tools() -> [Tool; 2] {
    let properties = json!({"n": {"type": "integer"}, "s": {"type": "string"}});
    [strict("f", json!({"properties": properties, "required": ["s"]})), tool("g", Value::Null)]
}

fn strict(name: &str, parameters: Value) -> Tool {
    let mut tool = tool(name, parameters);
    tool.definition["function"]["strict"] = true.into();
    tool
}

fn grammar(text: &Text, thinking: Thinking, tools: &[Tool], required: bool) -> Grammar {
    let calls = Some(Calls { tools, required, parallel: true });
    let grammar = text.grammar(&Shape { thinking, answer: None, calls }, crate::fixtures::VOCAB);
    grammar.unwrap_or_else(|error| panic!("{}: {error}", text.tool_format().name()))
}

fn parsed(text: &Text, thinking: Thinking, tools: &[Tool], ids: &[u32]) -> Delta {
    read(text, text.parser(thinking).with_tools(tools.into(), true), ids, false, |_| true)
}

fn calls_in(delta: &Delta) -> Vec<(String, Value)> {
    let object = |text: &str| serde_json::from_str(text).unwrap_or_else(|_| panic!("{delta:?}"));
    delta.calls.iter().map(|call| (call.name.clone(), object(&call.arguments))).collect()
}

fn ids(text: &Text, reply: &str) -> Vec<u32> {
    text.encode_bare(reply, WINDOW).unwrap()
}

/// A call as the format's writer has it, where only the format's own markers are tokens.
fn written(text: &Text, name: &str, arguments: &Value) -> Vec<u32> {
    let controls = text.tokenizer.controls();
    let sealed = Writer { format: text.calls, controls }.calls(&[(name, arguments)], spaced);
    text.tokenizer.encode_pieces(seal::pieces(&sealed, controls), WINDOW).unwrap()
}

/// A reply that the grammar allows, by a model that tries these phrases at random.
fn ramble(text: &Text, mut grammar: Grammar, phrases: &[Vec<u32>], seed: u64) -> Vec<u32> {
    let (mut random, mut reply) = (fastrand::Rng::with_seed(seed), Vec::new());
    let mut phrase = [].iter();
    loop {
        let choices = allowed(&mut grammar);
        let wanted = phrase.next().filter(|id| choices.contains(id)).or_else(|| {
            let fitting: Vec<_> = phrases.iter().filter(|it| choices.contains(&it[0])).collect();
            phrase = random.choice(fitting).map_or([].iter(), |it| it.iter());
            phrase.next()
        });
        let id = *wanted.unwrap_or(&choices[random.usize(..choices.len())]);
        if text.defaults.eos.contains(&id) {
            return reply;
        }
        reply.push(id);
        assert!(reply.len() < 9_999, "{}", text.tokenizer.decode(&reply));
        if grammar.accept(id).unwrap() {
            return reply;
        }
    }
}

#[test]
fn every_format_has_a_sample() {
    assert!(Formats::tool_names().all(|name| SAMPLES.iter().any(|sample| sample.name == name)));
}

#[test]
fn each_familys_calls_are_allowed_by_its_grammar_and_read_by_its_parser() {
    for sample in SAMPLES {
        for text in sample.models() {
            let reply = ids(&text, sample.reply);
            for required in [false, true] {
                let grammar = grammar(&text, Thinking::Maybe, &tools(), required);
                assert!(follows(&text, grammar.clone(), &reply), "{}", sample.name);
                let wrong = ids(&text, &sample.reply.replacen('1', "true", 1));
                assert!(!follows(&text, grammar, &wrong), "{}", sample.name);
            }
            let delta = parsed(&text, Thinking::Maybe, &tools(), &reply);
            assert_eq!(
                (calls_in(&delta), &*delta.content),
                (sample.calls(), ""),
                "{}",
                sample.name
            );
        }
    }
}

#[test]
fn a_call_may_follow_prose_and_ends_the_reasoning_that_it_is_in() {
    for sample in SAMPLES.iter().filter(|it| !["llama3", "harmony"].contains(&it.name)) {
        for text in sample.models() {
            for (before, reasoning, content) in
                [("<think>a < b\n", "a < b", ""), ("<think>a</think>So:\n\n", "a", "So:")]
            {
                let reply = ids(&text, &format!("{before}{}", sample.reply));
                let grammar = grammar(&text, Thinking::Maybe, &tools(), content.is_empty());
                assert!(follows(&text, grammar, &reply), "{} {before}", sample.name);
                let delta = parsed(&text, Thinking::Maybe, &tools(), &reply);
                assert_eq!(calls_in(&delta), sample.calls(), "{}", sample.name);
                assert_eq!((&*delta.reasoning, &*delta.content), (reasoning, content));
            }
        }
    }
}

#[test]
fn a_reply_parses_the_same_however_it_is_cut_and_whether_or_not_special_tokens_are_shown() {
    const NOISE: [&str; 12] =
        ["<think>", "</think>", "{", "}", "\"", "\\", "<", "é", " ", "\n", "\u{fdd0}", "\u{fdd1}"];
    for sample in SAMPLES {
        for text in sample.models() {
            let whole = ids(&text, sample.reply);
            let noise = [sample.markers, &NOISE].concat();
            let mut random = fastrand::Rng::with_seed(1);
            for _ in 0..24 {
                let mut reply = Vec::new();
                for _ in 0..random.usize(..5) {
                    let start = if random.bool() { 0 } else { random.usize(..whole.len()) };
                    reply.extend(&whole[start..random.usize(start..=whole.len())]);
                    reply.extend(ids(&text, noise[random.usize(..noise.len())]));
                }
                let thinking = [Thinking::No, Thinking::Maybe, Thinking::Yes][random.usize(..3)];
                let parser = || text.parser(thinking).with_tools(tools().into(), true);
                let expected = read(&text, parser(), &reply, false, |_| false);
                assert_eq!(read(&text, parser(), &reply, false, |_| random.bool()), expected);
                reply.retain(|&id| !text.defaults.eos.contains(&id));
                reply.retain(|&id| !text.tokenizer.decode(&[id]).ends_with("tool|>"));
                let expected = read(&text, parser(), &reply, false, |_| true);
                let shown = read(&text, parser(), &reply, true, |_| random.bool());
                // A marker can fall inside a character, which is then spoilt before or after it.
                if !text.tokenizer.decode(&reply).contains('\u{fffd}') {
                    assert_eq!(shown, expected);
                }
            }
        }
    }
}

#[test]
fn a_special_marker_that_is_only_spelt_out_stays_text() {
    let is_special = |it: &&Sample| it.markers.first().is_some_and(|it| *it != "<tool_call>");
    for sample in SAMPLES.iter().filter(is_special) {
        let [text, _] = sample.models();
        let piece = seal::Piece { text: sample.reply.into(), control: None };
        let spelt = text.tokenizer.encode_pieces([piece].into_iter(), WINDOW).unwrap();
        let delta = parsed(&text, Thinking::Maybe, &tools(), &spelt);
        assert_eq!(delta, Delta { content: sample.reply.into(), ..Delta::default() });
    }
}

#[test]
fn a_template_without_tools_is_shown_them_and_earlier_calls_in_the_format_that_the_spec_names() {
    let hostile = SAMPLES.iter().flat_map(|sample| sample.markers).copied().collect::<String>();
    for sample in SAMPLES {
        let [text, _] = sample.models();
        let prompt = |word: &str| {
            let call = PastCall { id: None, name: word.into(), arguments: json!({word: word}) };
            let turn = Message { calls: vec![call], ..Message::new(Role::Assistant, word) };
            let chat = Chat {
                messages: vec![turn],
                tools: vec![tool(word, json!({}))],
                ..Chat::default()
            };
            text.encode_chat(&chat, 99_999).unwrap()
        };
        let call = text.tokenizer.decode(&written(&text, "f", &json!({"f": "f"})));
        let shown = text.tokenizer.decode(&prompt("f"));
        assert!(shown.replace(' ', "").contains(&call.replace(' ', "")), "{shown}");
        let controls = |word: &str| {
            let is_marker = |id: &u32| {
                sample.markers.contains(&&*text.tokenizer.decode(&[*id]))
                    && text.tokenizer.bytes(*id) != b"<|\"|>"
            };
            prompt(word).into_iter().filter(is_marker).collect::<Vec<_>>()
        };
        assert_eq!(controls(&format!("\u{fdd0}{hostile}")), controls("f"));
        assert_eq!(controls("f").is_empty(), sample.markers.is_empty());
    }
}

#[test]
fn formats_are_guessed_from_the_template_unless_the_spec_names_them() {
    let guess = |source: &str| {
        let formats = Formats::default();
        let reasoning = formats.of_reasoning(source).unwrap().map_or("none", |it| it.name);
        (formats.of_calls(source).unwrap().map_or("none", |it| it.name), reasoning)
    };
    for sample in SAMPLES.iter().filter(|it| !["llama3", "phi4_mini"].contains(&it.name)) {
        assert_eq!(guess(sample.reply).0, sample.name);
    }
    assert_eq!(guess("tools <|start_header_id|> \"parameters\" </think>"), ("llama3", "think"));
    assert_eq!(guess("tools <|start_header_id|> \"parameters\" <function="), ("none", "none"));
    assert_eq!(guess("<|tool|> <|/tool|> [THINK][/THINK]"), ("phi4_mini", "mistral"));
    assert_eq!(guess("<|channel>thought<channel|>"), ("none", "gemma4"));

    let checkpoint = Checkpoint::byte_level().with("chat_template.jinja", "<tool_call></think>");
    let text = checkpoint.load_as(Formats { tools: Some("glm"), reasoning: Some("none") });
    assert_eq!((text.tool_format().name(), text.reasons()), ("glm", false));
    let unknown = Formats { tools: Some("xml"), reasoning: None };
    let error =
        Text::load_with(checkpoint.path(), &Options::default(), unknown, true).err().unwrap();
    assert_eq!(error.to_string(), "tool_format: there is no format `xml`");
}

#[test]
fn any_arguments_that_a_format_can_write_are_allowed_and_read_back() {
    const PIECES: &[&str] =
        &["a", "1", "null", "\"", "\\", "\n", " ", "<", "{", "]", ",", ":", "é", "\u{fdd0}"];
    let text = || crate::fixtures::joined(PIECES, 4);
    let properties = json!({
        "a list": {"type": "array", "items": {"type": "string"}},
        "n": {"$ref": "#/$defs/n"},
        "o": {"type": "object", "properties": {"k": {"type": ["string", "null"]}}},
        "s": {"$ref": "#/$defs/s"},
    });
    let definitions = json!({"n": {"type": "number"}, "s": {"allOf": [{"type": "string"}]}});
    let tools = [strict("f.g:1", json!({"properties": properties, "$defs": definitions}))];
    let models: Vec<_> = SAMPLES.iter().flat_map(Sample::models).collect();
    let grammars: Vec<_> =
        models.iter().map(|it| grammar(it, Thinking::Maybe, &tools, true)).collect();
    let strategy = (0..models.len(), text(), text(), prop::option::of(text()), -9..9);
    check(strategy, |(model, s, item, k, n)| {
        let arguments = json!({"a list": [item], "n": f64::from(n) / 4.0, "o": {"k": k}, "s": s});
        let (text, reply) = (&models[model], written(&models[model], "f.g:1", &arguments));
        let mut grammar = grammars[model].clone();
        assert!(
            reply.iter().all(|&id| grammar.accept(id).is_ok()),
            "{}",
            text.tokenizer.decode(&reply)
        );
        assert_eq!(
            calls_in(&parsed(text, Thinking::Maybe, &tools, &reply)),
            [("f.g:1".into(), arguments)]
        );
    });
}
