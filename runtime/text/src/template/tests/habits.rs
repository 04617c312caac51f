//! Templates that refuse or drop part of an ordinary conversation, as some published ones do.

use super::*;

/// Two calls with reasoning and content, and their results in the other order.
fn with_calls() -> Chat {
    let call = |name: &str| PastCall {
        id: Some(format!("call_of_{name}_0001")),
        name: name.into(),
        arguments: json!({"x": 1}),
    };
    let result = |name: &str| Message {
        call_id: call(name).id,
        ..Message::new(Role::Tool, name.to_uppercase())
    };
    let turn = Message {
        calls: vec![call("f"), call("g")],
        reasoning: Some("hm".into()),
        ..Message::new(Role::Assistant, "so")
    };
    Chat {
        messages: vec![Message::new(Role::User, "q"), turn, result("g"), result("f")],
        ..Chat::default()
    }
}

/// `each` writes the message `m`.
fn prompt(sign: &str, each: &str, chat: &Chat) -> String {
    let template = format!("{{# {sign} #}}{{% for m in messages %}}{each};{{% endfor %}}");
    rendered(&Checkpoint::byte_level().load_with(&template), chat)
}

#[test]
fn calls_are_given_the_ids_that_the_model_knows() {
    let each = "{% for c in m.tool_calls %}{{ c.function.name }}={{ c.id }} {% endfor %}{{ m.tool_call_id }}";
    let ids = |sign| prompt(sign, each, &with_calls());
    assert_eq!(ids("[TOOL_CALLS]"), ";f=call00001 g=call00002 ;call00002;call00001;");
    let counted = ";f=functions.f:0 g=functions.g:1 ;functions.g:1;functions.f:0;";
    assert_eq!(ids("<|tool_calls_section_begin|>"), counted);
    assert!(ids("<tool_call>").ends_with(";call_of_g_0001;call_of_f_0001;"));
}

#[test]
fn calls_reach_a_template_that_wants_their_arguments_as_text_and_no_content() {
    let each = "{% if m.content is none %}{% for c in m.tool_calls %}\
        {{ c.function.name + c.function.arguments }}{% endfor %}{% else %}{{ m.content }}{% endif %}";
    assert_eq!(prompt("<tool_call>", each, &with_calls()), r#"q;so;f{"x": 1}g{"x": 1};G;F;"#);
}

#[test]
fn nothing_is_lost_on_a_template_that_writes_one_call_and_one_text_of_a_message() {
    let each = "{{ raise_exception('both') if m.content and m.thinking }}{{ m.content }}{{ m.thinking }}\
        {{ m.tool_calls[0].function.name if m.tool_calls }}";
    assert_eq!(prompt("<tool_call>", each, &with_calls()), "q;hm\n\nsof;F;g;G;");
}

#[test]
fn reasoning_becomes_a_part_of_the_content_only_for_a_template_that_reads_parts() {
    let calls = "{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}";
    let parts = "{% if m.content is string %}{{ m.content }}{% else %}\
        {% for part in m.content %}({{ part[part.type] }}){% endfor %}{% endif %}";
    let shown = |content| prompt("<tool_call>", &format!("{content}{calls}"), &with_calls());
    assert_eq!(shown(parts), "q;(hm)(so)fg;G;F;");
    assert_eq!(shown("{{ m.content }}"), "q;sofg;G;F;");
}

#[test]
fn every_system_message_reaches_a_template_that_shows_only_the_first() {
    let roles = [Role::System, Role::Developer, Role::User, Role::Developer];
    let messages =
        roles.into_iter().zip('a'..).map(|(role, text)| Message::new(role, text)).collect();
    let each = "{{ m.role + m.content if loop.first or m.role not in ['system', 'developer'] }}";
    assert_eq!(
        prompt("", each, &Chat { messages, ..Chat::default() }),
        "systema\n\nb;userc;userd;"
    );
}

#[test]
fn a_tool_gains_a_description_only_for_a_template_that_fails_without_one() {
    let chat = Chat { tools: vec![tool("f", Value::Null)], ..Chat::user("q") };
    let each = "{% for t in tools %}{{ t.function.name + t.function.description }}{% endfor %}";
    assert_eq!(prompt("<tool_call>", each, &chat), "f;");
    let listed = prompt("<tool_call>", "{{ tools | tojson }}", &chat);
    assert!(listed.contains(r#"{"name": "f", "parameters": null}"#), "{listed}");
}

#[test]
fn the_switch_for_reasoning_is_whichever_variable_the_template_reads() {
    let switch = |template| Checkpoint::byte_level().load_with(template).thinking_switch();
    assert_eq!(switch("{{ '<think>' if thinking else '</think>' }}"), Some("thinking"));
    assert_eq!(switch("{{ enable_thinking }}{{ thinking }}"), Some("enable_thinking"));
    assert_eq!(switch("{{ messages[0].thinking }}"), None);
}
