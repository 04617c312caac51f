//! Seeded damage to valid specs: nothing panics, and formatting changes no meaning.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::*;

#[rustfmt::skip]
const PIECES: &[&str] = &[
    "", "", "", " ", "\n", "\n\n", "\r\n", "\t", "# note\n", "#\n", " # (\"\n", "{", "}", "(", ")", "[", "]",
    "=", ",", ";", "*", "\"", "\\", "..", ".", "_", "-", "%", "0", "1", "9", "000", "e9", "Ki", "k", "é", "“",
    "\u{a0}", "\0", " tokens", " windows", " GiB", "auto", " step 2", "use \"spec.plim\"", "plimsoll 1",
    " extends chat", "h200 * 8", "tenant { kv_share = 50% }", "x = [a, f(b = 1)]", "18446744073709551615",
];

fn comments(text: &str) -> Vec<String> {
    let text = crate::source::decode(text.as_bytes()).unwrap();
    let document = crate::syntax::parse(0, &text, &Default::default()).unwrap();
    document.comments.iter().map(|span| text[span.start..span.end].trim_end().into()).collect()
}

#[test]
fn damaged_specs_never_panic_and_format_faithfully() {
    let glm = super::import::imported("glm_moe_dsa/config.json", |_| ()).unwrap()
        + "deployment split { model = m context = 783 tokens redact = [email, phone]
             prefill { device = h100 * 2 parallel = pipeline kv_pool = auto }
             decode { device = l4 kv_pool = 1.5 GiB } }";
    let edit = (any::<Index>(), select(&[0, 0, 0, 1, 1, 2, 9][..]), select(PIECES));
    let cases = (select(vec![SPEC.to_string(), glm]), prop::collection::vec(edit, 1..4));
    let config = Config {
        cases: 2_000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let accepted = std::cell::Cell::new(0);
    let outcome = TestRunner::new(config).run(&cases, |(mut text, edits)| {
        for (at, removed, piece) in edits {
            let start = text.floor_char_boundary(at.index(text.len()));
            text.replace_range(start..text.floor_char_boundary(start + removed), piece);
        }
        let plans = check(&text).map_err(|found| assert!(found.json()[0]["rendered"].is_string()));
        accepted.set(accepted.get() + u32::from(plans.is_ok()));
        if let Ok(tidy) = formatted(&text) {
            prop_assert_eq!(&formatted(&tidy).unwrap(), &tidy);
            prop_assert_eq!(comments(&tidy), comments(&text));
            prop_assert_eq!(check(&tidy).map_err(drop), plans);
        }
        Ok(())
    });
    outcome.unwrap();
    assert!(accepted.get() > 50, "only {} damaged specs were still valid", accepted.get());
}
