use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::Formats;
use crate::fixtures::{Checkpoint, check, joined, tool};

const HERMES: &str = "hermes";
const LLAMA: &str = "llama3";
const GLM: &str = "glm";
const XML: &str = "qwen3_coder";
const GEMMA: &str = "gemma4";

fn without_tools(thinking: Thinking, format: &str) -> ReplyParser {
    let formats = Formats { tools: Some(format), reasoning: Some("think") };
    Checkpoint::byte_level().load_as(formats).parser(thinking)
}

fn parser(thinking: Thinking, format: &str, parallel: bool) -> ReplyParser {
    let properties = json!({
        "s": {"type": "string"},
        "n": {"type": "integer"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    });
    let tools = [tool("f", json!({"properties": properties}))];
    without_tools(thinking, format).with_tools(tools.into(), parallel)
}

/// Takes each piece's output on its own, as a stream does.
fn parse<'a>(mut parser: ReplyParser, pieces: impl IntoIterator<Item = &'a str>) -> Delta {
    let mut whole = Delta::default();
    for piece in pieces.into_iter().map(Some).chain([None]) {
        let mut delta = Delta::default();
        match piece {
            Some(piece) => parser.push(piece, &mut delta),
            None => parser.finish(&mut delta),
        }
        whole.reasoning += &delta.reasoning;
        whole.content += &delta.content;
        *whole.arguments() += &delta.continued;
        whole.calls.extend(delta.calls);
    }
    whole
}

/// Checks the reply whole, a character at a time, and cut in two in every way.
fn expect(parser: ReplyParser, reply: &str, reasoning: &str, content: &str, calls: &[&str]) {
    let call = |arguments: &&str| ToolCall { name: "f".into(), arguments: arguments.to_string() };
    let expected = Delta {
        reasoning: reasoning.into(),
        content: content.into(),
        calls: calls.iter().map(call).collect(),
        ..Delta::default()
    };
    assert_eq!(parse(parser.clone(), reply.split_inclusive(|_| true)), expected, "{reply}");
    for (at, _) in reply.char_indices() {
        assert_eq!(parse(parser.clone(), [&reply[..at], &reply[at..]]), expected);
    }
}

#[test]
fn reasoning_is_only_what_opens_a_reply() {
    let [no, maybe, yes] =
        [Thinking::No, Thinking::Maybe, Thinking::Yes].map(|it| without_tools(it, HERMES));
    expect(maybe.clone(), "\n<think>\nhm <é\n</think>\n\nyes\n", "hm <é", "yes\n", &[]);
    expect(maybe.clone(), "<think>cut short </thi", "cut short </thi", "", &[]);
    expect(yes, "a</think>b</think>", "a", "b</think>", &[]);
    for plain in [" so <think>a</think>", " <thin", "<<think>", "\n"] {
        expect(maybe.clone(), plain, "", plain, &[]);
    }
    expect(no, "<think>a</think>", "", "<think>a</think>", &[]);
}

#[test]
fn qwen_calls_keep_their_arguments_as_written() {
    let qwen = || parser(Thinking::Maybe, HERMES, true);
    let arguments = r#"{"s": "\"</tool_call>", "n": 12345678901234567890123}"#;
    let reply = format!(
        "<think>a</think>Ok.\n<tool_call>\n{{\"name\": \"f\", \"arguments\": {arguments}}}\n</tool_call>\n"
    );
    expect(qwen(), &reply, "a", "Ok.", &[arguments]);
    let two =
        r#"<tool_call>{"name":"f"}</tool_call> <tool_call>{"arguments":"{\"n\":1}","name":"f"}"#;
    expect(qwen(), two, "", "", &["{}", r#"{"n":1}"#]);
    expect(parser(Thinking::No, HERMES, false), two, "", "", &["{}"]);
}

#[test]
fn llama_calls_are_json_that_opens_the_reply_and_names_a_tool() {
    let llama = || parser(Thinking::No, LLAMA, true);
    let reply = r#" {"name": "f", "parameters": {"s": "}"}}; {"type": "function", "name": "f", "parameters": {}}"#;
    expect(llama(), reply, "", "", &[r#"{"s": "}"}"#, "{}"]);
    for answer in
        [r#"{"name": "Ada"} {"name": "f"}"#, r#"Use {"name": "f"}"#, r#"{"name": "f""#, " "]
    {
        expect(llama(), answer, "", answer, &[]);
    }
}

#[test]
fn glm_values_take_their_types_from_the_schema() {
    let glm = || parser(Thinking::Yes, GLM, true);
    let pair = |key, value| format!("<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>");
    for (key, value, json) in [
        ("s", "42", r#""42""#),
        ("s", " \"</tool_call>", r#"" \"</tool_call>""#),
        ("n", "42", "42"),
        ("maybe", "null", "null"),
        ("maybe", "7", r#""7""#),
        ("other", "[1]", "[1]"),
        ("other", "", r#""""#),
    ] {
        let reply = format!("a</think><tool_call>f\n{}</tool_call>", pair(key, value));
        expect(glm(), &reply, "a", "", &[&format!(r#"{{"{key}": {json}}}"#)]);
    }
}

#[test]
fn only_a_real_call_ends_the_reasoning() {
    let hermes = || parser(Thinking::Yes, HERMES, true);
    let call = r#"<tool_call>{"name": "f"}</tool_call>"#;
    expect(hermes(), &format!("a\n{call}\n</think>b"), "a", "b", &["{}"]);
    expect(hermes(), "Use <tool_call> now.</think>b", "Use <tool_call> now.", "b", &[]);
    expect(without_tools(Thinking::Yes, HERMES), call, call, "", &[]);
    let bare = r#"{"name": "f"}"#;
    expect(parser(Thinking::Yes, LLAMA, true), &format!("{bare}</think>{bare}"), bare, "", &["{}"]);
}

#[test]
fn the_usual_slips_are_still_calls() {
    for (format, reply, arguments) in [
        (
            XML,
            "<function=f>\n<parameter=n>None</parameter></function>\n</tool_call>",
            r#"{"n": null}"#,
        ),
        (
            XML,
            "<tool_call><function=f><parameter=s>\n\na\n\n</parameter></function>",
            r#"{"s": "\na\n"}"#,
        ),
        (
            GEMMA,
            r#"<|tool_call>call:f{ s: "a,}", n:[True, b c] }"#,
            r#"{"s": "a,}", "n": [true, "b c"]}"#,
        ),
        ("mistral", r#"[TOOL_CALLS]f{"n": 1}"#, r#"{"n": 1}"#),
        ("mistral_list", r#"[TOOL_CALLS][{"name": "f", "arguments": {}, "id": "a"}]"#, "{}"),
        ("phi4_mini", r#"functools[{"name": "f", "arguments": {}}]"#, "{}"),
    ] {
        expect(parser(Thinking::No, format, true), reply, "", "", &[arguments]);
    }
}

#[test]
fn what_is_not_a_call_stays_content() {
    for (format, reply) in [
        (HERMES, "a <tool_call>{broken}</tool_call> b <tool_"),
        (HERMES, r#"<tool_call>{"name": "f", "arguments": [1]}</tool_call>"#),
        (HERMES, r#"<tool_call>{"name": "unknown", "arguments": {"s": "cut"#),
        (HERMES, r#"<tool_call>{"name": "f", "other": {"s": "cut"#),
        (GLM, "<tool_call>unknown<arg_key>s</arg_key><arg_value>a</arg_value>"),
        (GLM, "<tool_call>two words</tool_call>\n"),
    ] {
        expect(parser(Thinking::No, format, true), reply, "", reply, &[]);
    }
}

#[test]
fn arguments_are_passed_on_before_their_call_ends() {
    for (format, begun, so_far) in [
        (HERMES, r#"<tool_call>{"name": "f", "arguments": {"s": "a"#, r#"{"s": "a"#),
        (LLAMA, r#"{"name": "f", "parameters": {"n": [1"#, r#"{"n": [1"#),
        (GLM, "<tool_call>f<arg_key>s</arg_key><arg_value><\"</arg_", r#"{"s": "<\""#),
    ] {
        let mut delta = Delta::default();
        parser(Thinking::No, format, true).push(begun, &mut delta);
        assert_eq!(delta.calls, [ToolCall { name: "f".into(), arguments: so_far.into() }]);
    }
}

#[test]
fn a_call_that_has_begun_stays_one_and_loses_nothing_around_it() {
    let head = r#"<tool_call>{"name": "f", "arguments": {"n": 1"#;
    let pair = "<tool_call>f<arg_key>s</arg_key><arg_value>a<";
    for (format, reply, content, arguments) in [
        (HERMES, head.into(), "", r#"{"n": 1"#),
        (HERMES, format!("{head}</tool_call>b"), "b", r#"{"n": 1"#),
        (HERMES, format!("{head}}}\n</tool_call>"), "", r#"{"n": 1}"#),
        (HERMES, format!("{head}}}}} So <b>"), " So <b>", r#"{"n": 1}"#),
        (GEMMA, "<|tool_call>call:f{n:[1<tool_call|>b".into(), "b", r#"{"n": [1"#),
        (GLM, pair.into(), "", r#"{"s": "a<"#),
        (GLM, format!("{pair}/arg_value> oops"), " oops", r#"{"s": "a""#),
        (
            GLM,
            format!("{pair}</arg_value><arg_key>n</arg_key><arg_value>2</arg_value></tool_call>"),
            "",
            r#"{"s": "a<", "n": 2}"#,
        ),
    ] {
        expect(parser(Thinking::No, format, true), &reply, "", content, &[arguments]);
    }
}

#[test]
fn any_reply_parses_the_same_however_it_is_cut_and_loses_no_text() {
    const PIECES: &[&str] = &[
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        "<arg_key>",
        "</arg_key>",
        "<arg_value>",
        "</arg_value>",
        "<function=",
        "<|tool_call>call:g{",
        r#"{"name": "f"}"#,
        r#"<tool_call>{"name": "f", "arguments": {"#,
        "<tool_call>f<arg_key>s</arg_key><arg_value>",
        "{",
        "}",
        "\"",
        "\\",
        "<",
        "f",
        "é",
        " ",
        "\n",
        ";",
    ];
    let thinkings = [Thinking::No, Thinking::Maybe, Thinking::Yes];
    let of_format = |format| thinkings.map(|thinking| (thinking, parser(thinking, format, true)));
    let parsers = [HERMES, LLAMA, GLM, XML, GEMMA].map(of_format).concat();
    let cuts = prop::collection::vec(any::<bool>(), 200);
    check((joined(PIECES, 14), 0..parsers.len(), cuts), |(reply, place, cuts)| {
        let (thinking, parser) = &parsers[place];
        let whole = parse(parser.clone(), [&*reply]);
        let mut cuts = cuts.into_iter().cycle();
        let pieces = reply.split_inclusive(|_| cuts.next() == Some(true));
        assert_eq!(parse(parser.clone(), pieces), whole);
        if whole.calls.is_empty() && *thinking == Thinking::No {
            assert_eq!(whole.content, reply);
        }
    });
}
