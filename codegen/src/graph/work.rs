//! What one token costs: the figures behind `bench`'s limits.

use super::*;

/// One token's bytes and arithmetic. Scales, norms and other vectors are left out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Work {
    /// The weight bytes that one decoded token reads.
    pub weight_bytes: u64,
    /// The layers' matmuls, for one row.
    pub layer_flops: u64,
    /// The head's matmul, for one row of logits.
    pub head_flops: u64,
    /// The cache bytes that are read for each earlier token. Attention over a selection does not
    /// count, since it does not grow with the sequence.
    pub bytes_per_key: u64,
    /// The arithmetic on those bytes.
    pub flops_per_key: u64,
}

impl Graph {
    pub fn work(&self) -> Work {
        let element = self.element_bytes(Element::Precision);
        let size = |matrix: &Matrix| if matrix.storage == Storage::Precision { element } else { 1 };
        let head = self.head.rows * self.head.columns;
        let mut work =
            Work { weight_bytes: head * size(&self.head), head_flops: 2 * head, ..Work::default() };
        for op in self.layers.iter().flat_map(|&block| &self.blocks[block].ops) {
            let uses = match op {
                Op::ExpertsUp { experts, .. } | Op::ExpertsDown { experts, .. } => {
                    experts.active.into()
                }
                // `Absorb` accounts for the whole of the matrix that the two share.
                Op::Expand { .. } => 0,
                _ => 1,
            };
            for matrix in op.weights().0 {
                work.weight_bytes += uses * matrix.rows * matrix.columns * size(matrix);
                work.layer_flops += uses * matrix.rows * matrix.columns * 2;
            }
            let (read, multiplied) = match op {
                Op::Attention { shape, .. } => {
                    (2 * shape.kv_heads * shape.head_dim, 2 * shape.heads * shape.head_dim)
                }
                Op::LatentAttention { shape, selection: None, .. } => (
                    shape.kv_rank + shape.rope_dim,
                    shape.heads * (2 * shape.kv_rank + shape.rope_dim),
                ),
                Op::Select { query, head_dim, .. } => (*head_dim, query.width),
                _ => (0, 0),
            };
            work.bytes_per_key += read * element;
            work.flops_per_key += multiplied * 2;
        }
        work
    }
}
