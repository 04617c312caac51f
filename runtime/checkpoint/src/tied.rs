//! A matrix that a model uses twice, which tools save under either of its names or under both.

use plimsoll_ir::{Element, Encoding, Matrix};

use crate::{Error, Result, Weights};

impl Weights {
    /// Makes `embedding` readable if only `head` was saved. If both were, they must hold the same
    /// values: a head that was trained apart cannot be dropped.
    #[doc(hidden)]
    pub fn tie(&mut self, embedding: &str, head: &str, [rows, cols]: [usize; 2]) -> Result<()> {
        if embedding == head || !self.tensors.contains_key(head) {
            return Ok(());
        }
        if !self.tensors.contains_key(embedding) {
            self.aliases.insert(embedding.into(), head.into());
            return Ok(());
        }
        let (shape, floats) = ([rows as u64, cols as u64], Encoding::plain(Element::F32));
        let open = |name| self.matrix(&Matrix::whole(name, shape, floats), 0, 0);
        let matrices = [open(embedding)?, open(head)?];
        let mut values = [vec![0.0; cols], vec![0.0; cols]];
        for row in 0..rows {
            for (matrix, values) in matrices.iter().zip(&mut values) {
                matrix.read_f32(row, values);
            }
            // A NaN in both is for the loader to name.
            if values[0].iter().zip(&values[1]).any(|(a, b)| a != b && a.to_bits() != b.to_bits()) {
                return Err(Error::Untied { head: head.into(), embedding: embedding.into(), row });
            }
        }
        Ok(())
    }
}
