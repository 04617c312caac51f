//! A program that is not what its graph means.

#[path = "../../../../tests/fixtures/faults.rs"]
mod planted;

use plimsoll_codegen::graph::fused;
use plimsoll_dsl::plan::Precision;
use plimsoll_engine::backend::Depth;

use crate::support::{Roomy, family, isolated, load_for, selftest, small, target};

#[test]
fn the_self_test_names_the_op_with_a_planted_fault_and_the_whole_pass_fails_too() {
    isolated(&[], || {
        let (model, capacity) = (family("llama"), small::<Roomy>());
        let target = target(&capacity, Precision::Bf16);
        for (name, blamed, plant) in planted::FAULTS {
            let mut graph = fused(&model, &target);
            plant(&mut graph);
            let checks = selftest(&mut *load_for(&graph, &target, capacity), &model, Depth::Full);
            let failed = checks.unwrap().into_iter().filter(|check| !check.passed());
            let (passes, ops): (Vec<_>, Vec<_>) =
                failed.partition(|it| it.kernel.contains("whole pass"));
            println!("{name}: {passes:?} {:?}", ops.first());
            assert!(!ops.is_empty() && ops.iter().all(|op| op.kernel.contains(blamed)), "{ops:?}");
            assert_eq!(passes.len(), 2, "{name}");
        }
    });
}
