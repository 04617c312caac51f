//! What runs before and after the layers, and between steps.

use plimsoll_cuda_program::Argument::{self, Scratch};
use plimsoll_cuda_program::meaning::{self, Meaning};
use plimsoll_cuda_program::{Address, Count, Extent, Format, Matrix, Order, STRIP, Weight, wire};

use super::builder::{ALWAYS, Builder, Call, at, rope};
use super::kernel::{File, Instance, shape};

/// The threads of a block that ranks `items` numbers. The histogram needs 256.
pub(super) fn ranking_threads(items: u64) -> u64 {
    if items > 8192 { 1024 } else { 256 }
}

impl Builder<'_> {
    /// The kernels that scrub and that transfer pages.
    pub(super) fn page_kernels(&mut self) -> [usize; 2] {
        [("scrub_pages", "Scrub", 6), ("transfer_pages", "Transfer", 8)].map(
            |(label, template, fields)| {
                let parameter_bytes = 8 * (fields + wire::PAGES_A_LAUNCH as u64);
                let instance = Instance::new(File::Pages, template, 128, String::new());
                self.kernel(label, Instance { parameter_bytes, ..instance })
            },
        )
    }

    /// If embedding and head share one table, loads it here and returns it.
    pub(super) fn prelude(&mut self, shares_table: bool) -> Option<Matrix> {
        let enabled = self.buffers.counts + 4 * Count::KINDS as u64;
        let mut arguments = vec![self.count(Count::Spans)];
        arguments.extend([enabled, self.buffers.spans, self.buffers.pages].map(Scratch));
        arguments.extend([Argument::Stamps, Argument::Layers, Scratch(self.buffers.bad)]);
        let across = [self.context.div_ceil(1024).min(64), 1];
        let call = Call { count: Count::Spans, across, ..Call::rows(1, arguments) };
        let instance = Instance::new(File::Pages, "CheckStamps", 128, String::new());
        self.launch("check_stamps", instance, call);
        self.end_op(Meaning::CheckStamps);

        for (rotation, out) in self.angles.clone() {
            let pairs = rotation.frequencies.len() as u64;
            let address = Address::Common(self.reserve(4 * pairs));
            self.section.weights.push(Weight::Constant(address, rotation.frequencies.clone()));
            let shape = shape![PAIRS = pairs, AMPLITUDE = rotation.amplitude];
            let instance = Instance::new(File::Rope, "Angles", pairs.next_multiple_of(32), shape);
            let (count, rows) = (self.count(Count::Rows), Scratch(self.buffers.rows));
            let arguments = vec![count, rows, Argument::Weight(address), at(out)];
            self.launch("angles", instance, Call::rows(1, arguments));
            self.end_op(Meaning::Angles { rope: rope(&rotation), out });
        }

        shares_table.then(|| {
            let table = self.stacked(&[&self.graph.embedding], 1, Order::Plain);
            let (Address::Own(offset) | Address::Common(offset)) = table.address;
            Matrix { address: Address::Common(offset), ..table }
        })
    }

    pub(super) fn embed(&mut self, table: Option<Matrix>) {
        let table =
            table.unwrap_or_else(|| self.stacked(&[&self.graph.embedding], 1, Order::Plain));
        let out = self.value(self.graph.residual);
        let threads = (out.width / 2).next_multiple_of(32).min(512);
        let instance = Instance::new(File::Embed, "Embed", threads, shape![COLUMNS = out.width]);
        let arguments = vec![
            self.count(Count::Rows),
            Scratch(self.buffers.rows),
            Scratch(self.buffers.slots),
            Argument::Weight(table.address),
            at(out),
        ];
        self.launch("embed", instance, Call::rows(1, arguments));
        self.end_op(Meaning::Embed { table, out });
    }

    pub(super) fn head(&mut self, table: Option<Matrix>) {
        let graph = self.graph;
        let matrix = table.unwrap_or_else(|| self.stacked(&[&graph.head], 1, Order::Plain));
        let (vocab, stride) = (matrix.rows, matrix.rows.next_multiple_of(STRIP));
        let norm = Some(self.norm(&graph.final_norm));
        let logits = self.temporary(self.batch, stride, Format::F32);
        let linear = meaning::Linear {
            input: meaning::Input { values: self.value(graph.residual), norm },
            sampled: true,
            matrix,
            bias: None,
            epilogue: meaning::Epilogue::Store,
            out: logits,
        };
        self.dense("logits", &linear, None);
        self.end_op(Meaning::Linear(linear));

        // The logits are the first temporary of both ops, which is how they outlive the first.
        let logits = self.temporary(self.batch, stride, Format::F32);
        let adjusted = self.temporary(self.batch, stride, Format::F32);
        let shape = shape![VOCAB = vocab, STRIDE = stride];
        let instance = Instance::new(File::Sample, "Sampler", ranking_threads(vocab), shape);
        let wire::Buffers { samples, adjustments, masks, slots, results, .. } = self.buffers;
        let mut arguments = vec![self.count(Count::Samples), at(logits), at(adjusted)];
        arguments.extend([samples, adjustments, masks, slots, results].map(Scratch));
        let blocks = Extent::every(1);
        let call = Call { count: Count::Samples, when: ALWAYS, blocks, across: [1, 1], arguments };
        self.launch("sample", instance, call);
        self.end_op(Meaning::Sample { logits });
    }
}
