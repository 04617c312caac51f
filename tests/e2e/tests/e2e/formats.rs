//! Weights that stay quantised in memory.

use crate::harness::{Fixture, tests_path};
use crate::invariance::{alone, in_a_crowd, scoring_reproduces};
use crate::parity::{agrees_at_both_precisions, instruction_sets};
use crate::selftest::passes;

pub const CHECKPOINTS: [&str; 3] = ["llama_awq", "llama_int4", "llama_fp8"];

fn is_invariant(fixture: &Fixture) {
    let solo = alone(&fixture.serve(&[]).client);
    let threaded = fixture.serve(&["--threads", "3"]);
    assert!(in_a_crowd(&threaded.client) == solo, "{}: a crowd changed an answer", fixture.family);
    scoring_reproduces(&threaded.client, &solo);
}

#[test]
fn every_checkpoint_agrees_with_transformers() {
    for name in CHECKPOINTS {
        agrees_at_both_precisions(Fixture::cpu, name);
        #[cfg(feature = "gpu")]
        agrees_at_both_precisions(Fixture::gpu, name);
    }
}

#[test]
fn four_bits_pass_the_self_test_and_keep_their_bits_on_every_instruction_set() {
    for isa in instruction_sets() {
        let fixture = |name| Fixture::cpu(name).env("PLIMSOLL_CPU_ISA", isa);
        for name in ["patchy", "awkward_int4"] {
            passes(&fixture(name), &["--random-weights"]);
        }
        is_invariant(&fixture("llama_awq"));
    }
}

#[test]
fn a_checkpoint_in_another_format_is_refused_before_it_is_read() {
    let other = tests_path("reference/llama_int4");
    let log =
        Fixture::cpu("llama_awq").env("PLIMSOLL_WEIGHTS", other).try_serve(&[]).err().unwrap();
    assert!(
        log.contains("the spec has awq(group = 128), but") && log.contains("for int4"),
        "{log}"
    );
}
