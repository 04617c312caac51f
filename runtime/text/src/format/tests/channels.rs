//! Replies that are a list of messages, as gpt-oss's are, and the other forms of reasoning.

use super::*;
use crate::fixtures::{VOCAB, rendered};

const TEMPLATE: &str = "Reasoning: {{ reasoning_effort | default('medium') }}{% for m in messages %}\
    <|start|>{{ m.role }}<|channel|>final<|message|>{{ m.content }}<|end|>{% endfor %}<|start|>assistant";
const THOUGHT: &str = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
const FINAL: &str = "<|channel|>final<|message|>";

fn models() -> [Text; 2] {
    [HARMONY, &[]].map(|markers| Checkpoint::with_special(markers).load_with(TEMPLATE))
}

#[test]
fn each_channel_goes_to_its_own_part_of_the_reply() {
    let call = "<|message|>{\"s\": \"a\"}";
    let preamble = "<|channel|>commentary<|message|>So.<|end|><|start|>assistant";
    for text in models() {
        for (rest, content, name) in [
            (format!("{FINAL}Go to=it <b>"), "Go to=it <b>", None),
            ("<|channel|>final <|constrain|>JSON<|message|>{}<|end|>".into(), "{}", None),
            (format!(" to=functions.f<|channel|>commentary json{call}"), "", Some("f")),
            (format!("<|channel|>analysis to=functions.f code{call}"), "", Some("f")),
            (
                format!("<|channel|>commentary to=functions.f<|channel|>commentary{call}"),
                "",
                Some("f"),
            ),
            (
                format!("{preamble}<|channel|>commentary to=browser.open{call}"),
                "So.",
                Some("browser.open"),
            ),
        ] {
            let delta =
                parsed(&text, Thinking::Maybe, &tools(), &ids(&text, &format!("{THOUGHT}{rest}")));
            assert_eq!((&*delta.reasoning, &*delta.content), ("Hm.", content), "{rest}");
            assert_eq!(
                calls_in(&delta),
                Vec::from_iter(name.map(|it| (it.into(), json!({"s": "a"}))))
            );
        }
    }
    let [text, _] = models();
    let cut =
        read(&text, text.parser(Thinking::Maybe), &ids(&text, "<|channel|>anal"), false, |_| true);
    assert_eq!(cut, Delta::default());
}

#[test]
fn a_grammar_binds_the_final_channel_and_leaves_the_analysis_free() {
    let schema = json!({"type": "array"});
    for text in models() {
        let permits = |thinking, calls, reply: &str| {
            let grammar = text.grammar(&Shape { thinking, answer: Some(&schema), calls }, VOCAB);
            follows(&text, grammar.unwrap(), &ids(&text, reply))
        };
        assert!(permits(Thinking::Maybe, None, &format!("{THOUGHT}{FINAL}[1]")));
        assert!(permits(Thinking::Maybe, None, &format!("{FINAL}[1]")));
        assert!(!permits(Thinking::Maybe, None, &format!("{THOUGHT}{FINAL}No.")));
        assert!(!permits(Thinking::Maybe, None, "[1]") && permits(Thinking::No, None, "[1]"));
        let (tools, call) = (tools(), " to=functions.g<|channel|>commentary json<|message|>{}");
        let calls = Some(Calls { tools: &tools, required: false, parallel: true });
        assert!(permits(Thinking::Maybe, calls, &format!("{THOUGHT}{call}")));
        let announced =
            format!("<|channel|>commentary<|message|>So.<|end|><|start|>assistant{call}");
        assert!(follows(
            &text,
            grammar(&text, Thinking::Maybe, &tools, false),
            &ids(&text, &announced)
        ));
    }
}

#[test]
fn a_reply_ends_at_a_return_or_a_call_and_not_at_the_end_of_a_message() {
    let checkpoint = Checkpoint::with_special(HARMONY);
    let end = checkpoint.load().tokenizer.id("<|end|>").unwrap();
    let settings = json!({"eos_token_id": end}).to_string();
    let checkpoint = checkpoint.with("generation_config.json", &settings);
    let ends = |text: Text| text.tokenizer.decode(&text.defaults.eos);
    assert_eq!(ends(checkpoint.load_with(TEMPLATE)), "<|im_end|><|call|><|return|>");
    assert_eq!(ends(checkpoint.load()), "<|im_end|><|end|>");
}

#[test]
fn effort_has_three_levels_and_the_prompt_can_skip_the_analysis() {
    for text in models() {
        let levels = crate::EFFORTS.map(|asked| text.reasoning_effort(asked).unwrap());
        assert_eq!(levels, ["low", "low", "low", "medium", "high", "high", "high"]);
        let skipped = "<|channel|>analysis<|message|><|end|><|start|>assistant";
        for (may_call, last, thinking) in
            [(false, FINAL, Thinking::No), (true, "", Thinking::Maybe)]
        {
            let mut prompt = text.encode_chat(&Chat::user("x"), WINDOW).unwrap();
            assert_eq!(text.thinking_after(&prompt), Thinking::Maybe);
            assert_eq!(text.skip_reasoning(&mut prompt, may_call), Ok(Some(thinking)));
            let plain = rendered(&text, &Chat::user("x"));
            assert_eq!(text.tokenizer.decode(&prompt), format!("{plain}{skipped}{last}"));
        }
    }
}

#[test]
fn reasoning_between_special_tokens_is_set_apart_and_free_under_a_grammar() {
    let schema = json!({"type": "array"});
    for (open, close) in [("[THINK]", "[/THINK]"), ("<|channel>thought\n", "<channel|>")] {
        let checkpoint =
            Checkpoint::with_special(&["[THINK]", "[/THINK]", "<|channel>", "<channel|>"]);
        let text = checkpoint.load_with(&format!("{{{{ '{open}{close}' if quick }}}}"));
        let reply = ids(&text, &format!("{open}Hm.\n{close}[1]"));
        let delta = read(&text, text.parser(Thinking::Maybe), &reply, false, |_| true);
        assert_eq!((&*delta.reasoning, &*delta.content), ("Hm.", "[1]"));
        let shape = Shape { thinking: Thinking::Maybe, answer: Some(&schema), calls: None };
        assert!(follows(&text, text.grammar(&shape, VOCAB).unwrap(), &reply));
        assert_eq!(text.thinking_after(&ids(&text, open)), Thinking::Yes);
        assert_eq!(text.thinking_after(&ids(&text, &[open, close].concat())), Thinking::No);
    }
}
