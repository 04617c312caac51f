//! The CUDA engine's answers, through HTTP, on the simulator.

use crate::harness::{Fixture, noise};
use crate::invariance::{alone, in_a_crowd, scoring_reproduces};
use crate::parity::{FAMILIES, agrees_at_both_precisions};

#[test]
fn every_family_agrees_with_transformers() {
    for family in FAMILIES {
        agrees_at_both_precisions(Fixture::gpu, family);
    }
}

#[test]
fn neither_neighbours_nor_prefill_change_a_bit() {
    for name in ["llama", "llama_f32", "qwen3_moe", "glm_moe_dsa"] {
        let server = Fixture::gpu(name).serve(&[]);
        let solo = alone(&server.client);
        assert!(in_a_crowd(&server.client) == solo, "{name}: a crowd changed an answer");
        scoring_reproduces(&server.client, &solo);
    }
}

#[test]
fn a_pool_too_small_for_the_crowd_changes_no_bit() {
    let solo = alone(&Fixture::gpu("llama").serve(&[]).client);
    assert!(in_a_crowd(&Fixture::gpu("llama_tight").serve(&[]).client) == solo);
}

#[test]
fn a_pipeline_of_three_gpus_gives_the_bits_of_one() {
    let one = Fixture::gpu("glm_moe_dsa").serve(&[]);
    let three = Fixture::gpu("glm_moe_dsa_pipeline").env("GPU_SIM_DEVICES", "3").serve(&[]);
    let prompts = [1, 17, 130, 257].map(|length| noise(length as u64, length));
    std::thread::scope(|scope| {
        for prompt in &prompts {
            scope.spawn(|| {
                assert_eq!(three.client.answer(prompt, 12), one.client.answer(prompt, 12))
            });
        }
    });
}
