//! What the CPU backend allocates, to the byte. The engine refuses a backend that differs.

use plimsoll_ir::*;

use crate::*;

/// What a graph's memory depends on besides the graph.
pub struct Sizes {
    pub(crate) element: usize,
    pub(crate) rows: usize,
    pub(crate) batch: usize,
    pub(crate) context: usize,
    pub(crate) top_k: usize,
    page: usize,
}

pub struct Footprint {
    pub weights: usize,
    /// One page of each of the graph's groups.
    pub pages: Vec<usize>,
    /// All the scratch, and the part of it that holds the graph's values.
    pub scratch: usize,
    pub activations: usize,
    /// The most that any op needs.
    pub need: Need,
}

impl Footprint {
    /// For steps of at most `rows` rows and `batch` sequences.
    pub fn of(graph: &Graph, [rows, batch, context, page]: [u64; 4]) -> Footprint {
        let activations = Layout::new(graph, rows).bytes as usize;
        let top_k = graph.selection.map_or(0, |value| graph.whole(value).width as usize);
        let [rows, batch, context, page] = [rows, batch, context, page].map(|size| size as usize);
        let sizes = Sizes { element: graph.precision.bytes(), rows, batch, context, top_k, page };

        let over_layers = |bytes: &dyn Fn(&Block) -> usize| {
            let blocks: Vec<usize> = graph.blocks.iter().map(bytes).collect();
            graph.layers.iter().map(|&block| blocks[block]).sum::<usize>()
        };
        let (vocab, hidden) = (graph.head.rows as usize, graph.head.columns as usize);
        let table = |matrix| Format::of(matrix).matrix(hidden, vocab, sizes.element);
        let own_head = if graph.head == graph.embedding { 0 } else { table(&graph.head) };
        let ends = table(&graph.embedding) + own_head;
        let layers = over_layers(&|block| block.ops.iter().map(|op| sizes.weights(op)).sum());
        let group = |keep| over_layers(&|block| sizes.page_bytes(block, keep));

        let needs = graph.ops().map(|(block, op)| sizes.need(block, op));
        let need = needs.fold(sizes.ends(graph), Need::or);
        let tables = graph.angle_tables().into_iter();
        let angles: usize = tables.map(|table| angles(rows, table.frequencies.len())).sum();
        Footprint {
            weights: ends + floats(hidden) + layers,
            pages: graph.groups().into_iter().map(group).collect(),
            scratch: activations
                + angles
                + need.bytes()
                + logits(batch, vocab)
                + sampling(batch, vocab),
            activations,
            need,
        }
    }
}

impl Sizes {
    fn weights(&self, op: &Op) -> usize {
        let Uses { matrices, vectors, expert_vectors, experts, .. } = op.uses();
        let copies = experts.map_or(1, |experts| experts.count as usize);
        let size = |all: &[&Vector]| all.iter().map(|it| floats(it.length as usize)).sum::<usize>();
        let vectors = size(&vectors) + copies * size(&expert_vectors);
        let Some(&first) = matrices.first() else { return vectors };
        // An op's matrices are packed as one.
        let (rows, columns) = match op {
            Op::Absorb(Absorb { shape, .. }) => (shape.heads * shape.kv_rank, shape.nope_dim),
            Op::Expand(Expand { shape, .. }) => (shape.heads * shape.value_dim, shape.kv_rank),
            Op::Linear(_) | Op::ExpertsUp(_) | Op::ExpertsDown(_) => {
                (matrices.iter().map(|matrix| matrix.rows).sum(), first.columns)
            }
            Op::Map(_)
            | Op::Write(_)
            | Op::Attention(_)
            | Op::Select(_)
            | Op::Route(_)
            | Op::Convolve(_)
            | Op::Delta(_) => (0, 0),
        };
        vectors + copies * Format::of(first).matrix(columns as usize, rows as usize, self.element)
    }

    /// One page of those of a block's stores that keep this, each with its stamp.
    fn page_bytes(&self, block: &Block, keep: Keep) -> usize {
        let stores = block.stores.iter().filter(|store| store.keep == keep);
        stores.map(|store| keep.page_rows(self.page) * store.row_bytes() as usize + STAMP).sum()
    }
}
