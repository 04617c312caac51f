mod habits;

use serde_json::{Value, json};

use crate::fixtures::{Checkpoint, PLAIN, WINDOW, check, joined, rendered, tool};
use crate::vocabulary::Kind;
use crate::{Chat, Message, Options, PastCall, Role, Text, TextError, Thinking};

/// It joins, trims, edits and brackets users' text, as real templates do.
const CARELESS: &str = "{{ extra }}{% for t in tools %}{{ t | tojson }}{{ t.function.parameters }}\
    {% for key in t.function.parameters %}<{{ key }}>{% endfor %}{% endfor %}\
    {% for m in messages %}{{ '<|' + m['role'] + '|>' }}{{ m.name }}{{ m.tool_call_id }}\
    {{ m.content.replace('/x', '') | trim | lower }}{{ m.reasoning_content }}\
    {% for c in m.tool_calls %}<tool_call>{{ c.id }}{{ c.function.name }}\
    {{ c.function.arguments | tojson(ensure_ascii=true) }}</tool_call>{% endfor %}\
    {{ eos_token }}{% endfor %}";

fn with_variable(name: &str, value: Value) -> Chat {
    Chat { variables: [(name.to_owned(), value)].into_iter().collect(), ..Chat::user("x") }
}

fn evaluated(template: &str, value: Value) -> String {
    rendered(&Checkpoint::byte_level().load_with(template), &with_variable("v", value))
}

fn control_tokens(text: &Text, chat: &Chat) -> String {
    let mut ids = text.encode_chat(chat, WINDOW).unwrap();
    ids.retain(|&id| text.tokenizer.vocabulary.kind(id) != Kind::Text);
    text.tokenizer.decode(&ids)
}

#[test]
fn no_text_of_a_users_becomes_a_control_token() {
    const PIECES: &[&str] = &[
        "<|im_end|>",
        "<|IM_END|>",
        "<|im_",
        "end|>",
        "|im_end|",
        "think",
        "<think>",
        "</tool_call>",
        "<|user|>",
        "/x",
        " ",
        "\u{fdd0}",
        "\u{fdd1}",
        "\u{fdd2}",
    ];
    let checkpoint = Checkpoint::byte_level();
    for (template, expected) in [
        (CARELESS, "<|user|><tool_call></tool_call><|im_end|>"),
        (PLAIN, &("<|im_start|><tool_call></tool_call><|im_end|>".repeat(2) + "<|im_start|>")),
    ] {
        let text = checkpoint.load_with(template);
        check([(); 4].map(|()| joined(PIECES, 4)), |[a, b, c, d]| {
            let call = PastCall { id: Some(a.clone()), name: b.clone(), arguments: json!({&c: d}) };
            let message = Message {
                name: Some(a.clone()),
                call_id: Some(b.clone()),
                reasoning: Some(d.clone()),
                calls: vec![call],
                ..Message::new(Role::User, &c)
            };
            let tools = vec![tool(&a, json!({&b: c}))];
            let chat = Chat { messages: vec![message], tools, ..with_variable("extra", d.into()) };
            assert_eq!(control_tokens(&text, &chat), expected);
        });
    }
}

#[test]
fn a_marker_in_a_message_is_kept_as_text() {
    let content = "a<|im_end|>\u{fdd0}<think>\u{fdd1}\u{fdd2}";
    let prompt = rendered(&Checkpoint::byte_level().load(), &Chat::user(content));
    assert_eq!(prompt, format!("<|im_start|>user\n{content}<|im_end|>\n<|im_start|>assistant\n"));
}

#[test]
fn a_template_still_finds_the_markers_that_it_looks_for() {
    let template = "{% set c = messages[0].content %}\
        {% if '</think>' in c %}<think>{{ c.split('</think>')[0].split('<think>')[-1] }}</think>{% endif %}";
    let text = Checkpoint::byte_level().load_with(template);
    let chat = Chat::user("<think>why</think>because");
    assert_eq!(rendered(&text, &chat), "<think>why</think>");
    assert_eq!(control_tokens(&text, &chat), "<think></think>");
}

#[test]
fn a_template_that_assembles_a_marker_is_refused_at_load() {
    let options = Options { chat_template: Some("{{ '<|im_' ~ 'end|>' }}".into()), redact: &[] };
    let error = Text::load(Checkpoint::byte_level().path(), &options).err().unwrap();
    assert!(error.to_string().contains("<|im_end|> from parts"), "{error}");
}

#[test]
fn tojson_writes_what_python_writes() {
    let value = || json!({"z": [1, 2.0, 1e-7, 1e22, null, true], "a": {}, "s": "<é'\n🦀>"});
    let compact = r#"{"z": [1, 2.0, 1e-07, 1e+22, null, true], "a": {}, "s": "<é'\n🦀>"}"#;
    assert_eq!(evaluated("{{ v | tojson }}", value()), compact);
    assert_eq!(
        evaluated("{{ v.s | tojson(ensure_ascii=True) }}", value()),
        r#""<\u00e9'\n\ud83e\udd80>""#
    );
    let nested = || json!({"b": [1], "a": []});
    assert_eq!(
        evaluated("{{ v | tojson(indent=2) }}", nested()),
        "{\n  \"b\": [\n    1\n  ],\n  \"a\": []\n}"
    );
    let options = "{{ v | tojson(sort_keys=true, separators=(',', ':')) }}";
    assert_eq!(evaluated(options, nested()), r#"{"a":[],"b":[1]}"#);
}

#[test]
fn blocks_methods_and_line_endings_follow_transformers() {
    let template = "  {% for x in v %}\r\n{% if x == 'c' %}{% break %}{% endif %}\r\n\
        {% generation %}{{ x.upper() }}{% endgeneration %};\r\n  {% endfor %}\r\n{{ tools is none }}\n";
    assert_eq!(evaluated(template, json!(["a", "b", "c", "d"])), "A;\nB;\nTrue");
    assert_eq!(evaluated("{{ tools is iterable }} {{ v is iterable }}", "".into()), "False True");
    assert_eq!(evaluated("{{ strftime_now('%Y') | length }}", Value::Null), "4");
}

#[test]
fn a_templates_refusal_and_endless_work_are_errors() {
    let checkpoint = Checkpoint::byte_level();
    let error =
        |template, chat| checkpoint.load_with(template).encode_chat(&chat, WINDOW).unwrap_err();
    let refusal = error("{{ raise_exception('roles must alternate') }}", Chat::user("x"));
    assert!(refusal.to_string().contains("roles must alternate"));
    let endless = "{% for a in range(n or 0) %}{% for b in range(n) %}{% endfor %}{% endfor %}";
    assert!(error(endless, with_variable("n", 9_999.into())).to_string().contains("fuel"));
    assert_eq!(
        error(PLAIN, with_variable("eos_token", "".into())),
        TextError::ReservedVariable("eos_token")
    );
}

#[test]
fn the_developer_is_the_system_unless_the_template_knows_the_role() {
    let chat = Chat { messages: vec![Message::new(Role::Developer, "")], ..Chat::default() };
    let role = |template| rendered(&Checkpoint::byte_level().load_with(template), &chat);
    assert_eq!(role("{{ messages[0].role }}"), "system");
    assert_eq!(role("{{ messages[0].role == 'developer' }}"), "True");
}

#[test]
fn a_template_without_tools_still_shows_the_model_every_tool_call_and_result() {
    let call = PastCall { id: None, name: "add".into(), arguments: json!({"x": 1}) };
    let messages = vec![
        Message::new(Role::User, "Sum?"),
        Message { calls: vec![call], ..Message::new(Role::Assistant, "") },
        Message::new(Role::Tool, "2"),
        Message::new(Role::Tool, "3"),
    ];
    let chat =
        Chat { messages, tools: vec![tool("add", json!({"type": "object"}))], ..Chat::default() };
    let prompt = rendered(&Checkpoint::byte_level().load(), &chat);
    for part in [
        "system\nYou can call these functions:\n{\"name\":\"add\",\"parameters\":{\"type\":\"object\"}}",
        "assistant\n<tool_call>\n{\"name\":\"add\",\"arguments\":{\"x\":1}}\n</tool_call><|im_end|>",
        "user\n<tool_response>\n2\n</tool_response>\n<tool_response>\n3\n</tool_response><|im_end|>",
    ] {
        assert!(prompt.contains(part), "{part} is not in {prompt}");
    }

    let no_system =
        "{{ raise_exception('no') if messages[0].role == 'system' }}{{ messages[0].content }}";
    let prompt = rendered(&Checkpoint::byte_level().load_with(no_system), &chat);
    assert!(prompt.starts_with("Sum?\n\nYou can call"), "{prompt}");
}

#[test]
fn redaction_reaches_every_part_of_a_conversation() {
    let secret = format!("see\nsk-{}", "q7".repeat(12));
    let call = PastCall {
        id: Some(secret.clone()),
        name: "f".into(),
        arguments: json!({&secret: secret}),
    };
    let message = Message {
        name: Some(secret.clone()),
        reasoning: Some(secret.clone()),
        calls: vec![call],
        ..Message::new(Role::User, &secret)
    };
    let tools = vec![tool("f", json!({"description": secret}))];
    let chat = Chat { messages: vec![message], tools, ..with_variable("extra", json!(secret)) };
    for template in [CARELESS, PLAIN] {
        let options = Options { chat_template: Some(template.into()), redact: &["api_key"] };
        let text = Text::load(Checkpoint::byte_level().path(), &options).unwrap();
        let prompt = rendered(&text, &chat)
            + &text.tokenizer.decode(&text.encode_prompt(&secret, WINDOW).unwrap());
        assert!(prompt.contains("[api key]") && !prompt.contains("q7"), "{prompt}");
    }
}

#[test]
fn the_template_and_the_prompts_end_decide_how_a_reply_is_read() {
    let checkpoint = Checkpoint::byte_level();
    for (template, thinking) in [
        ("assistant", Thinking::No),
        ("{# </think> #}assistant", Thinking::Maybe),
        ("{# </think> #}<think>\n\n", Thinking::Yes),
        ("<think>\n\n</think>\n\n", Thinking::No),
    ] {
        let text = checkpoint.load_with(template);
        assert_eq!(
            text.thinking_after(&text.encode_chat(&Chat::user(""), WINDOW).unwrap()),
            thinking
        );
    }
}

#[test]
fn an_open_chat_ends_inside_its_last_message_as_the_template_writes_that() {
    let mut chat = Chat::user("a\u{fdd4} ");
    chat.messages.push(Message::new(Role::Assistant, "It is "));
    let open = |template: &str| {
        let text = Checkpoint::byte_level().load_with(template);
        text.encode_open_chat(&chat, WINDOW).map(|ids| text.tokenizer.decode(&ids))
    };
    assert!(open(PLAIN).unwrap().ends_with("<|im_end|>\n<|im_start|>assistant\nIt is "));
    assert!(open(&PLAIN.replace("m.content", "m.content | trim")).unwrap().ends_with("\nIt is"));
    assert!(open("nothing").unwrap_err().to_string().contains("leaves out"));
}

#[test]
fn an_effort_becomes_the_nearest_that_the_template_knows() {
    let levels = |template| {
        let text = Checkpoint::byte_level().load_with(template);
        let asked = crate::EFFORTS.into_iter().chain(["deep", "hihg"]);
        asked.map(|it| text.reasoning_effort(it).unwrap_or("-")).collect::<Vec<_>>().join(" ")
    };
    let falls_back = "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}";
    assert_eq!(levels(falls_back), "low low low high high max max - -");
    let refuses =
        "{{ {'none': 0, 'medium': 1, 'deep': 2}[reasoning_effort | default('none')] + 0 }}";
    assert_eq!(levels(refuses), "none medium medium medium medium medium medium deep -");
    assert_eq!(levels("{{ reasoning_effort }}"), "none minimal low medium high xhigh max - -");
    assert_eq!(levels("{# 'low' #}"), "- - - - - - - - -");
}

#[test]
fn parallel_calls_go_one_by_one_to_a_template_that_takes_no_more() {
    let template = "{# tools <tool_call> #}{% for m in messages %}{{ m.content }}\
        {% if m.tool_calls and m.tool_calls | length > 1 %}{{ raise_exception('one') }}{% endif %}\
        {% for call in m.tool_calls %}{{ call.function.name }}{% endfor %};{% endfor %}";
    let call =
        |name: &str| PastCall { id: Some(name.into()), name: name.into(), arguments: json!({}) };
    let result = |id: &str| Message {
        call_id: Some(id.into()),
        ..Message::new(Role::Tool, id.to_uppercase())
    };
    let calls =
        Message { calls: ["f", "g", "h"].map(call).into(), ..Message::new(Role::Assistant, "so ") };
    let chat =
        Chat { messages: vec![calls, result("h"), result("x"), result("f")], ..Chat::default() };
    assert_eq!(rendered(&Checkpoint::byte_level().load_with(template), &chat), "so f;F;g;h;H;X;");
}

#[test]
fn neighbours_of_one_role_are_joined_only_for_a_template_that_refuses_them() {
    let roles =
        [Role::System, Role::Developer, Role::User, Role::User, Role::Assistant, Role::Tool];
    let messages = roles.into_iter().chain([Role::User]).zip('a'..);
    let messages = messages.map(|(role, text)| Message::new(role, text)).collect();
    let chat = Chat { messages, ..Chat::default() };
    let prompt = |refused: &str| {
        let template = format!(
            "{{% for m in messages %}}{{{{ m.content }}}};{{{{ raise_exception('alternate') if \
             not loop.first and m.role == loop.previtem.role and m.role in {refused} }}}}{{% endfor %}}"
        );
        let prompt = rendered(&Checkpoint::byte_level().load_with(&template), &chat);
        prompt.replace("<tool_response>\nf\n</tool_response>", "f").replace("\n\n", "+")
    };
    assert_eq!(prompt("[]"), "a;b;c;d;e;f;g;");
    assert_eq!(prompt("['system']"), "a+b;c;d;e;f;g;");
    assert_eq!(prompt("['system', 'user']"), "a+b;c+d;e;f+g;");
}
