use super::*;
use crate::{Compiler, Language};

fn compile(text: &Text, language: &Language, thinking: Thinking) -> Result<Grammar, String> {
    let source = language.source(text, &Shape { thinking, ..Shape::default() });
    Compiler::new(&text.lexicon(VOCAB))?.compile(&source.map_err(|error| error.to_string())?)
}

fn regex(text: &str) -> Language {
    Language::Regex(text.into())
}

fn grammar(text: &str) -> Language {
    Language::Grammar(text.into())
}

#[test]
fn each_language_allows_its_texts_and_no_others() {
    let text = Checkpoint::byte_level().load();
    let choices = ["yes", "yes, \"/\\", "é\u{7f}\n"];
    let cases: [(Language, &[&str], &[&str]); 9] = [
        (regex(r"^\d{2}/\w+$|x"), &["12/a_", "x"], &["1/a", "12/é", "xx", ""]),
        (regex("a*"), &["", "aaa"], &["b"]),
        (Language::Choice(choices.map(String::from).into()), &choices, &["ye", "yes,"]),
        // A greedy lexer would refuse the first text of each of these two.
        (grammar(r#"root ::= n n  n ::= [0-9]+"#), &["12"], &["1"]),
        (grammar(r#"root ::= "a" "b" | "abc" | "(" root ")""#), &["ab", "((abc))"], &["(ab"]),
        (
            grammar(
                "\u{feff}# a: b\r\nroot ::= (\r\n  item-1 # c\r\n  sp){1,2}\r\nsp ::= | \" \"\r\n\
                     item-1 ::= [^a-y\\]/-] | \"\\u00e9\\n\" .",
            ),
            &["z", "z é\n\n "],
            &["b", "]", "/", "-", "zzz"],
        ),
        (grammar(r#"root ::= "[" (root | ) "]" "ab"*"#), &["[[]]abab"], &["[]abb"]),
        (
            grammar("start: \"go \" WORD (\",\" WORD)*\r\nWORD: /[a-z]+/ // ::= }"),
            &["go a,bc"],
            &["go "],
        ),
        (grammar("%import common.INT\n?start: INT \"::=\" INT"), &["1::=23"], &["1"]),
    ];
    for (index, (language, inside, outside)) in cases.into_iter().enumerate() {
        let compiled = compile(&text, &language, Thinking::No).unwrap();
        for reply in inside.iter().chain(outside) {
            let permitted = follows(&text, compiled.clone(), reply);
            assert_eq!(permitted, inside.contains(reply), "{index}: {reply:?}");
        }
        let after_thought = compile(&text, &language, Thinking::Yes).unwrap();
        assert!(follows(&text, after_thought, &format!("hm</think>{}", inside[0])), "{index}");
    }
}

#[test]
fn a_language_that_cannot_be_enforced_is_refused_with_its_cause() {
    let text = Checkpoint::byte_level().load();
    for (language, cause) in [
        (regex("a(?=b)"), "look-around"),
        (regex("a\\"), "incomplete escape"),
        (regex("a)|(b"), "unopened group"),
        (Language::Choice(Vec::new()), "no choice"),
        (grammar(r#"top ::= "a""#), "no rule `root`"),
        (grammar("root ::= other"), "no rule `other`"),
        (grammar(r#"root ::= "a" root ::= "b""#), "`root` twice"),
        (grammar(r#"root ::= "a"#), "closing `\"`"),
        (grammar(r#"root ::= [\q]"#), "unknown escape"),
        (grammar(r#"root ::= "a"{x}"#), "repetition"),
        (grammar("root ::= 'a'"), "stray"),
        (grammar("start: \"a\"\n\nb: ("), "3(5): Expected"),
        (grammar(r#"top: "a""#), "start"),
    ] {
        let message = compile(&text, &language, Thinking::No).err().unwrap_or_default();
        assert!(message.contains(cause), "{cause}: {message}");
    }
}
