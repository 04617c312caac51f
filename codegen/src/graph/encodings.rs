//! Says how each matrix of a lowered graph is stored and held.

use plimsoll_dsl::model::Model;
use plimsoll_dsl::plan::{Processor, Target, WeightFormat};
use plimsoll_ir::*;

/// `graph`, whose matrices are all at the precision and whose blocks' layers have the same
/// [`Model::exceptions`], with the checkpoint's and the deployment's formats.
pub(super) fn assigned(mut graph: Graph, model: &Model, target: &Target) -> Graph {
    let plain = Encoding::plain(graph.precision.element());
    // A CPU multiplies integers faster than anything else, and a GPU's tensor cores need no help.
    let int8 = if target.processor == Processor::Cpu { Encoding::INT8 } else { Encoding::W8 };
    // The two tables lose more than other matrices at four bits.
    let (in_layers, in_tables) = match target.weights {
        WeightFormat::Stored => (plain, plain),
        WeightFormat::Int8 => (int8, int8),
        WeightFormat::Int4 => (Encoding::INT4, int8),
    };
    let assign = |matrix: &mut Matrix, layer, made| {
        matrix.stored = model.stored(&matrix.name, layer);
        matrix.encoding = matrix.stored.map_or(made, |stored| stored.encoding);
    };
    assign(&mut graph.embedding, 0, in_tables);
    assign(&mut graph.head, 0, in_tables);
    for (index, block) in graph.blocks.iter_mut().enumerate() {
        let layer = graph.layers.iter().position(|&kind| kind == index).unwrap_or(0);
        for op in &mut block.ops {
            let is_transposed = matches!(op, Op::Absorb(_));
            let mut matrices = matrices(op);
            for matrix in &mut matrices {
                let is_made = model.is_usually_quantised(&matrix.name);
                assign(matrix, layer, if is_made { in_layers } else { plain });
            }
            // An op's matrices are packed as one, and no kernel has a scale for each input.
            let has_row_scales =
                |it: &&mut Matrix| it.stored.and(it.encoding.row_scales()).is_some();
            if matrices.iter().any(|matrix| matrix.encoding != matrices[0].encoding)
                || is_transposed && matrices.iter().any(has_row_scales)
            {
                matrices.into_iter().for_each(|matrix| matrix.encoding = plain);
            }
        }
    }
    graph
}

fn matrices(op: &mut Op) -> Vec<&mut Matrix> {
    match op {
        Op::Linear(op) => op.parts.iter_mut().map(|part| &mut part.matrix).collect(),
        Op::Absorb(Absorb { kv_up, .. }) | Op::Expand(Expand { kv_up, .. }) => vec![kv_up],
        Op::ExpertsUp(op) => vec![&mut op.gate, &mut op.up],
        Op::ExpertsDown(op) => vec![&mut op.down],
        Op::Map(_)
        | Op::Write(_)
        | Op::Attention(_)
        | Op::Select(_)
        | Op::Route(_)
        | Op::Convolve(_)
        | Op::Delta(_) => vec![],
    }
}
