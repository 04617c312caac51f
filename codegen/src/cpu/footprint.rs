//! What the CPU backend allocates, to the byte. The engine refuses a backend that differs.

use plimsoll_capacity::Bytes;
use plimsoll_capacity::cpu::{self, Need, PANEL, SEGMENT, STRIP};
use plimsoll_dsl::model::Experts;
use plimsoll_dsl::plan::{Footprint, Target};

use super::{angle_tables, format_of};
use crate::graph::*;

/// The memory of `graph` on a CPU.
pub fn footprint(graph: &Graph, target: &Target) -> Footprint {
    let sizes = Sizes {
        element: graph.element_bytes(Element::Precision) as usize,
        rows: target.chunk.0 as usize,
        context: target.context.0 as usize,
        page: target.page.0 as usize,
    };
    let over_layers = |bytes: &dyn Fn(&Op) -> usize| {
        let blocks: Vec<usize> =
            graph.blocks.iter().map(|block| block.ops.iter().map(bytes).sum()).collect();
        graph.layers.iter().map(|&block| blocks[block]).sum::<usize>()
    };
    let (vocab, hidden, batch) =
        (graph.head.rows as usize, graph.head.columns as usize, target.batch as usize);
    let tables = if graph.head == graph.embedding { 1 } else { 2 };
    let ends = tables * sizes.matrix(&graph.head) + cpu::floats(hidden);

    let head = Need::normalise(batch, hidden, sizes.element).and(sizes.multiply(&graph.head, 0));
    let need = graph
        .blocks
        .iter()
        .flat_map(|block| &block.ops)
        .map(|op| sizes.need(op))
        .fold(head, Need::or);
    let angles = angle_tables(graph)
        .into_iter()
        .map(|table| cpu::angles(sizes.rows, table.frequencies.len()));
    let scratch = angles.sum::<usize>()
        + need.bytes()
        + cpu::logits(batch, vocab)
        + cpu::sampling(batch, vocab);
    Footprint {
        layers: 0..graph.layers.len() as u32,
        weights: Bytes((ends + over_layers(&|op| sizes.weights(op))) as u64),
        kv_per_token: Bytes(graph.token_bytes()),
        page_bytes: Bytes(over_layers(&|op| sizes.page_bytes(op)) as u64),
        scratch: Bytes(Layout::new(graph, target.chunk.0).bytes + scratch as u64),
    }
}

struct Sizes {
    element: usize,
    rows: usize,
    context: usize,
    page: usize,
}

impl Sizes {
    fn matrix(&self, matrix: &Matrix) -> usize {
        format_of(matrix).matrix(matrix.columns as usize, matrix.rows as usize, self.element)
    }

    fn weights(&self, op: &Op) -> usize {
        let (matrices, vectors) = op.weights();
        let vectors: usize = vectors.iter().map(|vector| cpu::floats(vector.length as usize)).sum();
        let Some(&first) = matrices.first() else { return vectors };
        // An op's matrices are packed as one.
        let (rows, columns) = match op {
            Op::Absorb { shape, .. } => (shape.heads * shape.kv_rank, shape.nope_dim),
            Op::Expand { shape, .. } => (shape.heads * shape.value_dim, shape.kv_rank),
            _ => (matrices.iter().map(|matrix| matrix.rows).sum(), first.columns),
        };
        let copies = match op {
            Op::ExpertsUp { experts, .. } | Op::ExpertsDown { experts, .. } => {
                experts.count as usize
            }
            _ => 1,
        };
        vectors + copies * format_of(first).matrix(columns as usize, rows as usize, self.element)
    }

    /// One page of the planes that `op` writes.
    fn page_bytes(&self, op: &Op) -> usize {
        let plane = |width: u64| cpu::plane_page(self.page, width as usize, self.element);
        match op {
            Op::Linear(Linear { epilogue: Epilogue::Qkv(Qkv { shape, .. }), .. }) => {
                2 * plane(shape.kv_heads * shape.head_dim)
            }
            Op::LatentStore { input: row, .. } | Op::IndexStore { key: row, .. } => {
                plane(row.width)
            }
            _ => 0,
        }
    }

    fn multiply(&self, matrix: &Matrix, outputs: usize) -> Need {
        Need::multiply(matrix.columns as usize, outputs, format_of(matrix), self.element)
    }

    fn input(&self, input: &Input) -> Need {
        let normalise = |_| Need::normalise(self.rows, input.view.width as usize, self.element);
        input.norm.as_ref().map(normalise).unwrap_or_default()
    }

    fn experts(&self, experts: &Experts, matrix: &Matrix) -> Need {
        self.multiply(matrix, 2 * PANEL)
            .and(Need::gather(matrix.columns as usize, self.element))
            .and(Need::group(self.rows, experts.count as usize, experts.active as usize))
    }

    fn need(&self, op: &Op) -> Need {
        let element = self.element;
        match op {
            Op::Linear(Linear { input, parts, epilogue }) => {
                let outputs = match epilogue {
                    Epilogue::Store(_) | Epilogue::Residual => 0,
                    Epilogue::SwiGlu(_) => 2 * PANEL,
                    Epilogue::Qkv(qkv) => qkv.shape.head_dim as usize,
                };
                self.input(input).and(self.multiply(&parts[0].matrix, outputs))
            }
            Op::Attention { shape, .. } => {
                let [heads, kv_heads, dim] =
                    [shape.heads, shape.kv_heads, shape.head_dim].map(|size| size as usize);
                Need::attend(STRIP * heads / kv_heads, STRIP, dim, dim, element)
                    .and(Need::partials(self.context, heads, dim))
            }
            Op::Route { experts, .. } => Need::route(experts.count as usize),
            Op::ExpertsUp { experts, input, gate, .. } => {
                self.input(input).and(self.experts(experts, gate))
            }
            Op::ExpertsDown { experts, down, .. } => self.experts(experts, down),
            Op::LatentStore { input: row, .. } | Op::IndexStore { key: row, .. } => {
                Need::row(row.width as usize)
            }
            Op::Select { weights, head_dim, top_k, .. } => {
                Need::select(weights.width as usize, *head_dim as usize, *top_k as usize, element)
            }
            Op::Absorb { shape, kv_up, .. } => {
                let (inputs, outputs) =
                    (shape.nope_dim as usize, (shape.kv_rank + shape.rope_dim) as usize);
                Need::multiply(inputs, outputs, format_of(kv_up), element)
                    .and(Need::gather(inputs, element))
            }
            Op::LatentAttention { shape, .. } => {
                let [heads, rank, rope] =
                    [shape.heads, shape.kv_rank, shape.rope_dim].map(|size| size as usize);
                Need::attend(heads, SEGMENT, rank + rope, rank, element).and(Need::row(rank + rope))
            }
            Op::Expand { shape, kv_up, .. } => self.multiply(kv_up, shape.value_dim as usize),
        }
    }
}
