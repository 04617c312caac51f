//! Schemas in the formats whose arguments are not JSON.

use super::*;
use crate::fixtures::VOCAB;

const OWN_NOTATIONS: [&str; 4] = ["qwen3_coder", "glm", "deepseek_v32", "gemma4"];

fn models() -> impl Iterator<Item = Text> {
    SAMPLES.iter().filter(|it| OWN_NOTATIONS.contains(&it.name)).flat_map(Sample::models)
}

fn of_one(schema: &Value) -> [Tool; 1] {
    let tree = json!({"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2});
    let definitions = json!({"id": {"type": "string"}, "tree": tree});
    [strict("f", json!({"properties": {"x": schema}, "required": ["x"], "$defs": definitions}))]
}

#[test]
fn a_value_is_allowed_and_read_back_only_if_it_fits_its_schema() {
    let tag = |it| json!({"type": "object", "properties": {"t": {"const": it}}, "required": ["t"]});
    let cases = [
        (json!({"$ref": "#/$defs/id"}), json!(["12345", "", "\n\n", "[1]"]), json!([])),
        (json!({"const": "7"}), json!(["7"]), json!(["8"])),
        (json!({"enum": ["1", 2, null, "a"]}), json!(["1", 2, null, "a"]), json!(["b", 3])),
        (
            json!({"anyOf": [{"$ref": "#/$defs/id"}, {"type": "null"}]}),
            json!(["7", null]),
            json!([]),
        ),
        (json!({"type": ["string", "integer"]}), json!([12, "12 apples", "true"]), json!([])),
        (json!({"type": ["string", "integer"], "minimum": 5}), json!([5, "a"]), json!([4])),
        (
            json!({"type": ["string", "array"], "items": {"type": "integer"}}),
            json!([[1], "a"]),
            json!([["a"]]),
        ),
        (json!({"type": "string", "minLength": 2, "maxLength": 999}), json!(["éé"]), json!(["é"])),
        (
            json!({"type": "string", "pattern": r"(?i)^a/\d$|z"}),
            json!(["A/1", "fizz"]),
            json!(["a/12"]),
        ),
        (json!({"type": "string", "format": "date"}), json!(["2024-02-29"]), json!(["2023-02-29"])),
        (json!({"type": "string", "format": "ipv6"}), json!(["::1"]), json!([":::"])),
        (json!({"type": "boolean"}), json!([true]), json!([1])),
        (json!({"$ref": "#/$defs/tree"}), json!([[[], [[]]]]), json!([[[], [], []], [1]])),
        (json!({"type": "array", "minItems": 2}), json!([[1, "</parameter>"]]), json!([[1]])),
        (json!({"oneOf": [tag("a"), tag("b")]}), json!([{"t": "b"}]), json!([{"t": "c"}, {}])),
        (json!({"const": {"a": ["b"]}}), json!([{"a": ["b"]}]), json!([{"a": []}])),
        (json!({}), json!([{"a": [1, "b", null]}, "text", 1.5]), json!([])),
    ];
    for text in models() {
        for (schema, fitting, others) in &cases {
            let tools = of_one(schema);
            let grammar = grammar(&text, Thinking::No, &tools, true);
            let all = [(fitting, true), (others, false)];
            let all = all
                .iter()
                .flat_map(|(it, fits)| it.as_array().unwrap().iter().map(move |it| (it, *fits)));
            for (value, fits) in all {
                let reply = written(&text, "f", &json!({"x": value}));
                let (mut grammar, shown) = (grammar.clone(), text.tokenizer.decode(&reply));
                assert_eq!(
                    reply.iter().all(|&id| grammar.accept(id).is_ok()),
                    fits,
                    "{schema} {shown}"
                );
                let calls = calls_in(&parsed(&text, Thinking::No, &tools, &reply));
                assert!(
                    !fits || calls == [("f".into(), json!({"x": value}))],
                    "{schema} {calls:?}"
                );
            }
        }
    }
}

#[test]
fn whatever_a_grammar_allows_is_read_as_calls_that_fit_their_schema() {
    let properties = json!({
        "e": {"enum": ["1", 2]},
        "l": {"type": "array", "items": {"type": "string", "maxLength": 14}, "maxItems": 2},
        "s": {"type": "string", "maxLength": 24},
        "u": {"type": ["string", "null"], "maxLength": 5},
    });
    let tools = [
        strict("f", json!({"properties": properties, "required": ["s"]})),
        tool("f2", Value::Null),
    ];
    let is_text = |value: &Value, most| value.as_str().is_some_and(|it| it.chars().count() <= most);
    let fits = |(key, value): (&String, &Value)| match &**key {
        "e" => *value == "1" || *value == 2,
        "l" => value.as_array().is_some_and(|all| all.iter().all(|it| is_text(it, 14))),
        "s" => is_text(value, 24),
        _ => key == "u" && (value.is_null() || is_text(value, 5)),
    };
    for sample in SAMPLES {
        let words =
            ["</think>", "</parameter>", "\n", "\"", "null", " ", "<", "]", "}", "1", "s", "l"];
        let ends = ["<|im_end|>", "<|end|><|start|>assistant", "</｜DSML｜parameter>"];
        for text in sample.models() {
            let phrases = [sample.markers, &words, &ends].concat();
            let phrases: Vec<_> = phrases.iter().map(|phrase| ids(&text, phrase)).collect();
            let grammar = grammar(&text, Thinking::Maybe, &tools, true);
            for seed in 0..6 {
                let reply = ramble(&text, grammar.clone(), &phrases, seed);
                let (delta, shown) =
                    (parsed(&text, Thinking::Maybe, &tools, &reply), text.tokenizer.decode(&reply));
                assert!(!delta.calls.is_empty() && delta.content.is_empty(), "{shown} {delta:?}");
                for (name, arguments) in calls_in(&delta) {
                    let has_s = arguments.get("s").is_some();
                    let all_fit = arguments.as_object().unwrap().iter().all(fits);
                    assert!(all_fit && has_s == (name == "f"), "{shown} {delta:?}");
                }
            }
        }
    }
}

#[test]
fn what_cannot_be_enforced_is_refused_by_name_unless_the_tool_is_not_strict() {
    for text in models().step_by(2) {
        for (schema, cause) in [
            (json!({"type": "array", "uniqueItems": true}), "uniqueItems"),
            (json!({"type": "string", "format": "colour"}), "format"),
            (json!({"type": "string", "not": {"const": "a"}}), "not"),
            (json!({"oneOf": [{"type": "string"}, {"maxLength": 2}]}), "oneOf"),
        ] {
            let mut tools = of_one(&schema);
            let error = |tools: &[Tool]| {
                let calls = Some(Calls { tools, required: true, parallel: false });
                text.grammar(&Shape { calls, ..Shape::default() }, VOCAB)
                    .err()
                    .map(|it| it.to_string())
            };
            assert!(error(&tools).is_some_and(|error| error.contains(cause)), "{schema}");
            tools[0].definition["function"]["strict"] = false.into();
            assert_eq!(error(&tools), None);
        }
    }
}

#[test]
fn references_cannot_make_writing_a_grammar_costly() {
    let wide: Vec<String> = (0..4_000).map(|n| format!("{n:040}")).collect();
    let properties = (0..400).map(|n| (format!("p{n}"), json!({"$ref": "#/$defs/a"})));
    let properties: serde_json::Map<_, _> = properties.collect();
    let doubled = json!({"anyOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/a"}]});
    let spellings = (0..8).map(|n| json!({"$ref": format!("#/$defs/a/b{}", "/0".repeat(n))}));
    let nested = (0..8).fold(json!(wide), |inner, _| json!([inner]));
    let copied = json!({"type": "array", "prefixItems": spellings.collect::<Value>(), "b": nested});
    for text in models().step_by(2) {
        let has_json = text.tool_format().name() != "gemma4";
        let copied = (copied.clone(), if has_json { "512 KiB" } else { "prefixItems" });
        for (a, cause) in [copied, (json!({"enum": wide}), "4 MiB"), (doubled.clone(), "levels")] {
            let tools = [strict("f", json!({"properties": properties, "$defs": {"a": a}}))];
            let calls = Some(Calls { tools: &tools, required: true, parallel: false });
            let error = text.source(&Shape { calls, ..Shape::default() }).err().unwrap();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}
