use std::path::Path;

use plimsoll_capacity::Tokens;
use plimsoll_checkpoint::Weights;
use plimsoll_dsl::plan::{Plan, Target};
use plimsoll_ir::plain::Evaluator;
use plimsoll_ir::*;
use plimsoll_selftest::Tensors;

use super::{fuse, fused, unfused};

fn plans() -> Vec<Plan> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let specs = [
        "tests/fixtures/specs/cpu.plim",
        "tests/fixtures/specs/more_cpu.plim",
        "models/glm-5-3/deployment.plim",
    ];
    specs.iter().flat_map(|spec| crate::load(&root.join(spec)).unwrap()).collect()
}

fn graph(plan: &Plan) -> Graph {
    fused(&plan.model, &plan.workers[0].target)
}

fn named(name: &str) -> Graph {
    graph(plans().iter().find(|plan| plan.name == name).unwrap())
}

/// The number of matrices that each matmul of a block joins.
fn joined(block: &Block) -> Vec<usize> {
    let parts = |op: &Op| if let Op::Linear(linear) = op { Some(linear.parts.len()) } else { None };
    block.ops.iter().filter_map(parts).collect()
}

#[test]
fn a_dense_layer_fuses_into_four_matmuls_and_attention() {
    let graph = named("smollm2");
    assert_eq!(graph.runs(0..30), [(0, 0..30)]);
    assert_eq!((graph.blocks[0].ops.len(), joined(&graph.blocks[0])), (5, vec![3, 1, 2, 1]));
}

#[test]
fn only_matrices_that_are_stored_alike_are_joined() {
    assert_eq!(joined(&named("glm_moe_dsa").blocks[0]), [4, 2, 1, 2, 1]);
    assert_eq!(joined(&named("glm_fp8").blocks[0]), [3, 2, 1, 1, 2, 1]);
}

#[test]
fn values_that_are_alive_together_never_overlap() {
    for graph in plans().iter().map(graph) {
        let layout = Layout::new(&graph, 17);
        let bytes = |id: ValueId| {
            let value = &graph.values[id.0];
            layout.offset(id)..layout.offset(id) + 17 * value.width * value.element.bytes()
        };
        for ops in graph.blocks.iter().map(|block| &block.ops) {
            let used = |ops: &[Op]| ops.iter().flat_map(Op::values).collect::<Vec<_>>();
            for now in 0..ops.len() {
                let mut alive = used(&ops[..=now]);
                alive.retain(|id| used(&ops[now..]).contains(id));
                alive.extend(graph.carried());
                for (&a, &b) in alive.iter().flat_map(|a| alive.iter().map(move |b| (a, b))) {
                    assert!(
                        a == b || bytes(a).end <= bytes(b).start || bytes(b).end <= bytes(a).start
                    );
                    assert!(bytes(a).end <= layout.bytes);
                }
            }
        }
    }
}

#[test]
fn values_that_are_not_alive_together_share_memory() {
    // The residual stream, and the gated value in the place of the query and attention's result.
    assert_eq!(Layout::new(&named("smollm2"), 512).bytes, 512 * (576 * 4 + 1_536 * 2));
}

#[test]
fn one_token_of_smollm2_reads_each_weight_once() {
    let work = named("smollm2").work();
    let norms = 61 * 576;
    assert_eq!((work.weight_bytes, work.bytes_per_key), (2 * (134_515_008 - norms), 23_040));
}

fn logits(graph: &Graph) -> Vec<Vec<f64>> {
    let logits = Evaluator::new(graph, &Tensors(&Weights::random(3))).pass(&[5, 1, 99]).unwrap();
    assert!(logits.iter().flatten().all(|logit| logit.is_finite()));
    logits
}

/// Fusion leaves out only the rounding of sums to f32.
fn assert_alike(one: &Graph, other: &Graph, name: &str) {
    let pairs = logits(one).concat().into_iter().zip(logits(other).concat());
    let error = pairs.map(|(one, other)| (one - other).abs()).fold(0.0, f64::max);
    assert!(error < 1e-4, "{name}: {error}");
}

#[test]
fn fusion_changes_no_result() {
    let is_small = |plan: &&Plan| plan.model.hidden < 500 && plan.name.ends_with("f32");
    let checked = plans().iter().filter(is_small).fold(0, |count, plan| {
        assert_alike(&graph(plan), &unfused(&plan.model, &plan.workers[0].target), &plan.name);
        count + 1
    });
    assert!(checked >= 15);
}

#[test]
fn what_cannot_be_folded_into_a_matmul_stays_an_op_of_its_own() {
    let plan = plans().into_iter().find(|plan| plan.name == "llama_f32").unwrap();
    let mut plain = unfused(&plan.model, &plan.workers[0].target);
    // A norm after attention's branch, and an up projection that is held unlike its gate.
    for op in &mut plain.blocks[0].ops {
        if let Op::Map(Map { function: function @ Function::Copy, input, .. }) = op
            && plain.values[input.value.0].name == "output"
        {
            *function = Function::Normalise(plain.final_norm.clone());
        } else if let Op::Linear(Linear { parts, .. }) = op
            && parts[0].matrix.name.contains("up_proj")
        {
            parts[0].matrix = parts[0].matrix.clone().stored_as(Stored::BLOCK_FP8);
        }
    }
    let mut folded = plain.clone();
    folded.blocks[0].ops = fuse::fuse(&plain.blocks[0].ops, &mut folded.values);
    let names: Vec<_> = folded.blocks[0].ops[2..].iter().map(|op| op.uses().name).collect();
    assert_eq!(names, ["matmul", "norm", "matmul", "matmul", "gate", "residual matmul"]);
    assert_alike(&folded, &plain, "llama");
}

#[test]
fn a_window_is_a_group_of_its_own_unless_the_context_never_fills_it() {
    let plan = plans().into_iter().find(|plan| plan.name == "ministral").unwrap();
    let groups = |context| {
        let target = Target { context: Tokens(context), ..plan.workers[0].target.clone() };
        fused(&plan.model, &target).groups()
    };
    assert_eq!([groups(16), groups(17)], [vec![Keep::All], vec![Keep::All, Keep::Last(16)]]);
}
