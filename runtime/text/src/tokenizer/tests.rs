use crate::fixtures::{Checkpoint, WINDOW, check, joined};
use crate::{Chat, Message, Role, TextError};

const WORDS: &[&str] = &[
    "a", "b", " ", "\n", "é", "e\u{301}", "語", "🦀", "<b>", "<", "\u{fdd0}", "\u{fdd1}",
    "\u{fdd2}",
];

#[test]
fn a_raw_prompt_encodes_as_the_reference_does_markers_and_all() {
    const PIECES: &[&str] =
        &["a", "b", " ", "\n", "🦀", "<b>", "<s>", "<e>", "<|im_end|>", "<think>"];
    for checkpoint in [Checkpoint::byte_level(), Checkpoint::byte_fallback()] {
        let (text, reference) = (checkpoint.load(), checkpoint.reference());
        check(joined(PIECES, 12), |prompt| {
            let expected = reference.encode(&*prompt, true).unwrap();
            assert_eq!(text.encode_prompt(&prompt, WINDOW).unwrap(), expected.get_ids());
        });
    }
}

#[test]
fn an_ordinary_message_encodes_as_the_reference_encodes_the_rendered_prompt() {
    let chat_ml = |a: &str, b: &str| {
        format!(
            "<|im_start|>user\n{a}<|im_end|>\n<|im_start|>user\n{b}<|im_end|>\n<|im_start|>assistant\n"
        )
    };
    let pieces = |a: &str, b: &str| format!("<s>{a}<e><s>{b}<e>");
    let formats: [fn(&str, &str) -> String; 2] = [chat_ml, pieces];
    for (checkpoint, format) in
        [Checkpoint::byte_level(), Checkpoint::byte_fallback()].iter().zip(formats)
    {
        let (text, reference) = (checkpoint.load(), checkpoint.reference());
        check((joined(WORDS, 8), joined(WORDS, 8)), |(a, b)| {
            let messages = [&a, &b].map(|content| Message::new(Role::User, content)).into();
            let ids = text.encode_chat(&Chat { messages, ..Chat::default() }, WINDOW).unwrap();
            assert_eq!(ids, reference.encode(format(&a, &b), false).unwrap().get_ids());
        });
    }
}

#[test]
fn merges_cannot_turn_a_message_into_a_control_token() {
    let text = Checkpoint::byte_fallback().load();
    let ids = text.encode_chat(&Chat::user("a<s>b<unk>"), WINDOW).unwrap();
    assert_eq!(ids.iter().filter(|&&id| id <= 1).count(), 1);
    assert_eq!(text.tokenizer.decode(&ids), "<s>a<s>b<unk><e>");
}

#[test]
fn a_character_without_a_token_is_named_wherever_it_is() {
    let text = Checkpoint::byte_level().load();
    for prompt in ["\u{4}", "\u{4}!", "!\u{4}!", "ab \u{4}"] {
        assert_eq!(text.encode_prompt(prompt, WINDOW), Err(TextError::NoToken('\u{4}')));
        assert_eq!(text.encode_chat(&Chat::user(prompt), WINDOW), Err(TextError::NoToken('\u{4}')));
    }
}

#[test]
fn a_prompt_over_the_window_is_counted_unless_it_is_far_over() {
    let text = Checkpoint::byte_level().load();
    assert_eq!(text.encode_prompt(&"x".repeat(783), 16).unwrap().len(), 783);
    // The character at the end would be an error of its own, if it were ever reached.
    let endless = "x".repeat(1 << 20) + "\u{4}";
    let refusal = Err(TextError::FarTooLong { counted: 32_768, window: 16 });
    assert_eq!(text.encode_prompt(&endless, 16), refusal);
}
