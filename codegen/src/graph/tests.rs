use std::path::Path;

use plimsoll_dsl::plan::Plan;

use super::*;

fn plans() -> Vec<Plan> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let specs = ["tests/fixtures/specs/cpu.plim", "models/glm-5-3/deployment.plim"];
    specs.iter().flat_map(|spec| crate::load(&root.join(spec)).unwrap()).collect()
}

fn graph(plan: &Plan) -> Graph {
    Graph::new(&plan.model, &plan.workers[0].target)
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
            layout.offset(id)
                ..layout.offset(id) + 17 * value.width * graph.element_bytes(value.element)
        };
        for ops in graph.blocks.iter().map(|block| &block.ops) {
            let used = |ops: &[Op]| ops.iter().flat_map(Op::values).collect::<Vec<_>>();
            for now in 0..ops.len() {
                let mut alive = used(&ops[..=now]);
                alive.retain(|id| used(&ops[now..]).contains(id));
                alive.extend(graph.selection.into_iter().chain([graph.residual]));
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

#[test]
fn stages_are_balanced_and_never_empty() {
    assert_eq!(balanced_stages(&[1; 6], 0, 0, 3), [0..2, 2..4, 4..6]);
    assert_eq!(balanced_stages(&[1; 6], 3, 0, 3), [0..1, 1..5, 5..6]);
    assert_eq!(balanced_stages(&[1, 1, 90], 0, 9, 3), [0..1, 1..2, 2..3]);
    assert_eq!(balanced_stages(&[u64::MAX; 2], 1, 1, 2), [0..1, 1..2]);
}
