//! The ops one at a time, for the self-test.

use std::ops::Range;

use plimsoll_engine::backend::{Depth, Fault};
use plimsoll_engine::probe::{Probe, Site};
use plimsoll_engine::step::Step;
use plimsoll_ir::ValueId;

use crate::At;
use crate::backend::{Cpu, guarded};
use crate::ops::Op;

impl Cpu {
    /// The address of `rows` of a value, and their bytes.
    fn place(&self, value: ValueId, rows: Range<usize>) -> Result<(*mut u8, usize), Fault> {
        let (At(offset, stride), region) = (self.at(value)?, &self.model.buffers[0]);
        if rows.end > self.shape.rows || offset + rows.end * stride > region.bytes() {
            return Err(Fault("the self-test asked for more rows than a step has".into()));
        }
        Ok((region.start().wrapping_add(offset + rows.start * stride), rows.len() * stride))
    }

    fn at(&self, value: ValueId) -> Result<At, Fault> {
        let found = self.shape.values.iter().find(|(number, _)| *number == value.0);
        found.map(|&(_, at)| at).ok_or_else(|| Fault(format!("the backend has no {value:?}")))
    }
}

impl Probe for Cpu {
    /// The pool becomes resident up to the last page that is used.
    fn page(&self, _: usize, index: u32) -> u32 {
        index
    }

    fn device(&self, _: Site) -> usize {
        0
    }

    /// Attention is split over threads for a few rows, and matmuls widen or unpack for many.
    fn sizes(&self, _: Site, depth: Depth) -> Vec<usize> {
        match depth {
            Depth::StartUp => vec![2, 9],
            Depth::Full => vec![1, 7, 37],
        }
    }

    fn begin(&mut self, _: Site, step: &Step) -> Result<(), Fault> {
        self.prepare(step)?;
        self.probed.clone_from(step);
        // Between the embedding and the first layer are the tables of angles.
        let angles = 1..self.model.layers[0].first_op;
        guarded(|| self.run_ops(step, angles, 0..step.tokens.len()))
    }

    fn kernels(&self, _: Site) -> Vec<String> {
        Vec::new()
    }

    fn run(&mut self, site: Site) -> Result<(), Fault> {
        let step = self.probed.clone();
        let op = match site {
            Site::Embed => 0,
            Site::Op { layer, index } => self.model.layers[layer].first_op + index,
            Site::Head => return guarded(|| self.model.head.run(&self.pass(&step, 0..0))),
        };
        guarded(|| self.run_ops(&step, op..op + 1, 0..step.tokens.len()))
    }

    fn write(&mut self, value: ValueId, rows: &[u8]) -> Result<(), Fault> {
        let (start, _) = self.place(value, 0..rows.len().div_ceil(self.at(value)?.1))?;
        // SAFETY: that many bytes are inside the activations, and no op is running.
        unsafe { start.copy_from_nonoverlapping(rows.as_ptr(), rows.len()) };
        Ok(())
    }

    fn read(&self, value: ValueId, rows: Range<usize>) -> Result<Vec<u8>, Fault> {
        let (start, bytes) = self.place(value, rows)?;
        // SAFETY: as for writing.
        Ok(unsafe { std::slice::from_raw_parts(start, bytes) }.to_vec())
    }

    fn logits(&self, sample: usize) -> Result<Vec<u8>, Fault> {
        assert!(sample < self.probed.samples.len());
        // SAFETY: the step's samples each have a row, and no op is running.
        let logits = &unsafe { self.model.head.logits.read(sample) }[..self.shape.vocab];
        Ok(logits.iter().flat_map(|logit| logit.to_le_bytes()).collect())
    }
}
