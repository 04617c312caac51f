mod languages;

use serde_json::{Value, json};

use crate::fixtures::{self, Checkpoint, PLAIN, VOCAB, WINDOW, allowed, tool};
use crate::{Calls, Detokenizer, Grammar, Shape, Text, Thinking, Tool};

const LLAMA: &str = "{# tools <|start_header_id|> \"parameters\" #}";

/// Whether the masks allow this reply, and then its end.
fn permits(text: &Text, shape: &Shape, reply: &str) -> bool {
    follows(text, text.grammar(shape, VOCAB).unwrap(), reply)
}

fn follows(text: &Text, grammar: Grammar, reply: &str) -> bool {
    fixtures::follows(text, grammar, &text.encode_bare(reply, WINDOW).unwrap())
}

/// What a model with no skill at all would write.
fn ramble(text: &Text, mut grammar: Grammar, seed: u32) -> String {
    let (mut random, mut reply, mut detokenizer) =
        (fastrand::Rng::with_seed(seed.into()), String::new(), Detokenizer::continuation());
    loop {
        let choices = allowed(&mut grammar);
        let id = choices[random.usize(..choices.len())];
        assert!(!text.tokenizer.bytes(id).is_empty(), "token {id} has no text");
        detokenizer.push(&text.tokenizer, id, &mut reply);
        if text.defaults.eos.contains(&id) || grammar.accept(id).unwrap() {
            return reply;
        }
    }
}

fn city() -> Value {
    json!({
        "type": "object",
        "properties": {"city": {"$ref": "#/$defs/name"}},
        "required": ["city"],
        "additionalProperties": false,
        "$defs": {"name": {"type": "string", "maxLength": 4}},
    })
}

/// `count` objects that begin alike, with the values that `value` gives.
fn union(count: usize, value: impl Fn(usize) -> Value) -> Value {
    let object = |n| json!({"type": "object", "properties": {"a": value(n)}, "required": ["a"]});
    json!({"anyOf": (0..count).map(object).collect::<Value>()})
}

/// Objects that a tag tells apart, before each goes on to many optional properties.
fn tagged(count: usize) -> Value {
    let object = |n| {
        let tag = ("tag".to_owned(), json!({"const": n}));
        let rest = (0..40).map(|k| (format!("k{k}"), json!({"$ref": "#"})));
        let properties: serde_json::Map<_, _> = [tag].into_iter().chain(rest).collect();
        json!({"type": "object", "properties": properties, "required": ["tag"]})
    };
    json!({"anyOf": (0..count).map(object).collect::<Value>()})
}

fn tools() -> [Tool; 2] {
    let mut weather = tool("weather", city());
    weather.definition["function"]["strict"] = true.into();
    [weather, tool("now", Value::Null)]
}

#[test]
fn every_path_through_a_schemas_masks_is_json_that_fits_it() {
    let text = Checkpoint::byte_level().load();
    let grammar =
        text.grammar(&Shape { answer: Some(&city()), ..Shape::default() }, VOCAB).unwrap();
    for seed in 0..16 {
        let reply: Value = serde_json::from_str(&ramble(&text, grammar.clone(), seed)).unwrap();
        assert!(reply["city"].as_str().unwrap().chars().count() <= 4, "{reply}");
    }
}

#[test]
fn reasoning_is_free_and_the_answer_after_it_is_not() {
    let schema = city();
    for checkpoint in [Checkpoint::byte_level(), Checkpoint::byte_level_with(&[])] {
        let text = checkpoint.load();
        let permits = |thinking, reply| {
            permits(&text, &Shape { thinking, answer: Some(&schema), calls: None }, reply)
        };
        assert!(permits(Thinking::Maybe, "<think>\nhm {\n</think>\n\n{\"city\": \"Oslo\"}"));
        assert!(permits(Thinking::Maybe, "{\n  \"city\": \"Oslo\"\n}"));
        assert!(permits(Thinking::Yes, "</think>{\"city\":\"\"}"));
        assert!(!permits(Thinking::Yes, "hm</think>Oslo"));
        assert!(!permits(Thinking::Yes, "{\"city\":\"\"}"));
        assert!(!permits(Thinking::No, "<think></think>{\"city\":\"\"}"));
        assert!(!permits(Thinking::No, "{\"city\":   \"\"}"));
    }
}

#[test]
fn a_strict_tool_binds_its_arguments_and_leaves_the_choice_to_the_model() {
    let (tools, schema) =
        (tools(), json!({"type": "object", "properties": {"name": {"type": "integer"}}}));
    let tagged = |arguments| {
        format!("<tool_call>\n{{\"name\": \"weather\", \"arguments\": {arguments}}}\n</tool_call>")
    };
    let bare = |arguments| format!("{{\"name\": \"weather\", \"parameters\": {arguments}}}");
    let formats: [(_, _, &dyn Fn(&'static str) -> String); 3] = [
        (Checkpoint::byte_level(), PLAIN, &tagged),
        (Checkpoint::byte_level_with(&[]), PLAIN, &tagged),
        (Checkpoint::byte_level(), LLAMA, &bare),
    ];
    for (checkpoint, template, call) in formats {
        let text = checkpoint.load_with(template);
        let calls = Some(Calls { tools: &tools, required: false, parallel: false });
        for answer in [None, Some(&schema)] {
            let permits =
                |reply: &str| permits(&text, &Shape { calls, answer, ..Shape::default() }, reply);
            assert!(permits(&call(r#"{"city": "Oslo"}"#)));
            assert!(!permits(&call(r#"{"town": "Oslo"}"#)));
            assert_eq!(permits("No need."), answer.is_none());
            assert!(answer.is_none() || permits(r#"{"name": 1}"#));
        }
    }
}

#[test]
fn a_control_token_cannot_appear_inside_a_json_string() {
    let (text, schema) = (Checkpoint::byte_level().load(), json!({"type": "string"}));
    let shape = Shape { answer: Some(&schema), ..Shape::default() };
    assert!(permits(&text, &shape, "\"<b>\""));
    assert!(!permits(&text, &shape, "\"<think>\"") && !permits(&text, &shape, "\"<|im_start|>\""));
}

#[test]
fn a_forced_call_invents_no_argument_and_passes_over_a_pattern_that_looks_ahead() {
    let text = Checkpoint::byte_level().load();
    let properties = json!({"to": {"type": "string", "pattern": "^(?!a)"}});
    for (parameters, takes_others) in [
        (json!({"properties": properties}), false),
        (json!({"properties": properties, "additionalProperties": true}), true),
        (json!({"type": "object"}), true),
    ] {
        let tools = [tool("f", parameters)];
        let calls = Some(Calls { tools: &tools, required: true, parallel: false });
        let permits = |key| {
            let call = format!(r#"{{"name": "f", "arguments": {{"{key}": "a"}}}}"#);
            let reply = format!("<tool_call>\n{call}\n</tool_call>");
            permits(&text, &Shape { calls, ..Shape::default() }, &reply)
        };
        assert_eq!((permits("to"), permits("cc")), (true, takes_others));
    }
}

fn closed_with_pattern(pattern: &str) -> Value {
    let properties = json!({"a": {}, "b1": {}, "b2": {}});
    json!({"properties": properties, "patternProperties": {pattern: {}}, "additionalProperties": false})
}

/// A schema of `count` definitions, each made from a reference to the next.
fn chain(count: usize, link: impl Fn(Value) -> Value) -> Value {
    let to = |n: usize| json!({"$ref": format!("#/$defs/d%20{n}")});
    let definition = |n| if n == count { json!({}) } else { link(to(n + 1)) };
    let definitions = (0..=count).map(|n| (format!("d {n}"), definition(n)));
    json!({"allOf": [to(0)], "$defs": definitions.collect::<serde_json::Map<_, _>>()})
}

#[test]
fn recursion_large_bounds_and_the_longest_allowed_chain_compile() {
    let text = Checkpoint::byte_level().load();
    for schema in [
        json!({"type": "array", "items": {"$ref": "#"}}),
        json!({"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
        json!({"type": "string", "pattern": "(?i)^".to_owned() + &"[a-z]".repeat(99)}),
        json!({"type": "array", "maxItems": 1_000_000_000}),
        json!({"type": "string", "minLength": 1_000_000_000}),
        closed_with_pattern("^(a|b[123])$"),
        closed_with_pattern("^a"),
        chain(600, |next| next),
        union(400, |n| json!({"const": n})),
        tagged(60),
        chain(super::schema::MAX_LEVELS / 50 - 2, |next| {
            (0..49).fold(next, |inner, _| json!({"items": inner}))
        }),
    ] {
        let grammar = text.grammar(&Shape { answer: Some(&schema), ..Shape::default() }, VOCAB);
        assert_eq!(grammar.err(), None, "{:.80}", schema.to_string());
    }
}

#[test]
fn a_schema_that_cannot_be_enforced_is_refused_briefly() {
    let text = Checkpoint::byte_level().load();
    let doubled = |mut next: Value| {
        next["type"] = "object".into();
        json!({"properties": {"a": next, "b": next}})
    };
    for (schema, cause) in [
        (json!({"type": "string", "pattern": "(["}), "regex"),
        (json!({"type": "string", "pattern": "(".repeat(9_999)}), "regex"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems"),
        (json!({"uniqueItems": true, "x-guidance": {"lenient": true}}), "uniqueItems"),
        (json!({"type": 7}), "type"),
        (closed_with_pattern("^(a|b[12])$"), "move those schemas"),
        (json!({"$ref": "#"}), "no text can satisfy"),
        (json!({"items": {"anyOf": [{"$ref": "#/items"}]}}), "only into a loop"),
        (json!({"pattern": "(?i:a)".to_owned() + &r"[\x00-\x{10FFFF}]".repeat(33)}), "ignore case"),
        (json!({"type": "integer", "minimum": i64::MIN}), "`minimum` is beyond"),
        (json!({"prefixItems": vec![json!({}); 501]}), "more than 500"),
        (json!({"$ref": "#/missing"}), "points to nothing"),
        (json!({"$ref": "urn:elsewhere"}), "points to nothing"),
        (json!({"$ref": "#/$defs/a", "$defs": {"a": {"$id": "urn:a"}}}), "nested `$id`"),
        (json!({"items": union(4_500, |n| json!({"const": n}))}), "open at once"),
        (union(70, |m| union(70, |n| json!({"const": 70 * m + n}))), "open at once"),
        (chain(9_999, |next| next), "levels"),
        (chain(60, doubled), "expand"),
    ] {
        let error = text.grammar(&Shape { answer: Some(&schema), ..Shape::default() }, VOCAB).err();
        let message = error.map(|error| error.to_string()).unwrap_or_default();
        assert!(message.contains(cause) && message.len() < 500, "{cause}: {message}");
    }
}
