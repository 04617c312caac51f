//! Chooses a matmul's kernels. Which one runs depends on the size of the step, but all of them sum
//! a row's products in the one order that the matrix's shape fixes.

use std::ops::RangeInclusive;

use plimsoll_cuda_program::{
    Address, Argument, Count, Cut, Extent, Matrix, Order, STRIP, Values, Weight,
};
use plimsoll_ir::{self as ir, Precision};

use super::builder::{Builder, Call, at, optional};
use super::kernel::{File, Instance, gating, shape};

/// Warps that keep about 6 MB of weights in flight, twice what an H100's memory needs to stay busy.
const BUSY_WARPS: u64 = 768;

/// The most rows that every block of a matmul normalises for itself.
const FUSED_ROWS: u64 = 4;

/// The threads that share a row's norm, in `norm.cu`.
const NORM_THREADS: u64 = 128;

/// How many of a step's rows one block takes, and with which kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tiling {
    /// Weights stream through registers, past this many rows.
    Stream(u64),
    /// Both operands are staged in shared memory.
    Tiled(u64),
}

impl Tiling {
    pub fn rows(self) -> u64 {
        let (Tiling::Stream(rows) | Tiling::Tiled(rows)) = self;
        rows
    }
}

/// An RMS norm whose gain is loaded.
#[derive(Clone, Copy)]
pub(super) struct Norm {
    pub gain: Address,
    pub eps: f32,
}

/// A matmul's left side.
#[derive(Clone, Copy)]
pub(super) struct Input {
    pub values: Values,
    pub norm: Option<Norm>,
}

/// One side of a matmul: a template of `matmul_operands.cu` or `qkv.cu`, its constants and fields.
#[derive(Clone)]
pub(super) struct Operand {
    pub template: &'static str,
    pub shape: String,
    pub fields: Vec<Argument>,
}

impl Operand {
    /// An epilogue that puts each item's results `stride` elements after the last one's.
    pub fn writing(template: &'static str, out: Values, stride: u64) -> Operand {
        Operand { template, shape: shape![OUT_STRIDE = stride], fields: vec![at(out)] }
    }

    /// The same, of the first half of a matrix's outputs gating the second.
    pub fn gating(activation: ir::Activation, out: Values, stride: u64) -> Operand {
        let plain = Operand::writing("Gate", out, stride);
        Operand { shape: plain.shape + &gating(activation), ..plain }
    }
}

/// The constants that `weights.cu` needs.
pub(super) fn packed(matrix: &Matrix) -> String {
    let scales = matrix.scales();
    shape![
        STRIPS = matrix.strips(),
        COLUMNS = matrix.columns,
        MATRIX_BYTES = matrix.bytes_each(),
        CODE = matrix.encoding.element,
        SCALE_COLUMNS = scales.map_or(matrix.columns, |scales| scales.columns),
        ROW_SCALE_BYTES = matrix.encoding.row_scales().map_or(0, |scales| scales.element.bytes()),
        ZEROS = scales.is_some_and(|scales| scales.zeros),
    ]
}

/// A matmul but for its input.
pub(super) struct Product<'a> {
    pub label: &'a str,
    pub matrix: &'a Matrix,
    /// How many of the matrices one row meets.
    pub used: u64,
    pub bias: Option<Address>,
    pub epilogue: Operand,
}

impl Product<'_> {
    /// The chunks in each segment of the columns, and the number of segments. A matrix with few
    /// strips is split further, so that a decode step still has enough warps.
    fn split(&self) -> (u64, u64) {
        // A warp has half as many bytes of nibbles in flight.
        let warps = BUSY_WARPS * if self.matrix.encoding.element.bits() == 4 { 2 } else { 1 };
        let wanted = warps.div_ceil(self.matrix.strips() * self.used).next_power_of_two().min(8);
        let chunks = self.matrix.columns / STRIP;
        let segment = chunks.div_ceil(wanted).next_multiple_of(4);
        (segment, chunks.div_ceil(segment))
    }

    /// The strips of each warp of a tiled block. A split sum needs two sets of accumulators, and so
    /// do sums that are scaled.
    fn strips_a_warp(&self) -> u64 {
        let has_one_set = self.split().1 == 1 && self.matrix.encoding.is_rounded();
        if has_one_set && self.matrix.strips() >= 64 { 2 } else { 1 }
    }

    fn chunk_bytes(&self) -> u64 {
        STRIP * STRIP * self.matrix.encoding.element.bits() / 8
    }
}

impl Builder<'_> {
    pub(super) fn norm(&mut self, norm: &ir::Norm) -> Norm {
        Norm { gain: self.vector(&norm.gain), eps: norm.eps }
    }

    pub(super) fn input(&mut self, input: &ir::Input) -> Input {
        let norm = input.norm.as_ref().map(|norm| self.norm(norm));
        Input { values: self.view(input.view), norm }
    }

    /// Loads `count` matrices, each made of `parts` one below the other.
    pub(super) fn stacked(&mut self, parts: &[&ir::Matrix], count: u64, order: Order) -> Matrix {
        let shape = [count, parts.iter().map(|part| part.rows).sum(), parts[0].columns];
        self.matrix(parts, shape, Cut::Stacked, order)
    }

    pub(super) fn matrix(
        &mut self,
        parts: &[&ir::Matrix],
        [count, rows, columns]: [u64; 3],
        cut: Cut,
        order: Order,
    ) -> Matrix {
        let encoding = parts[0].encoding;
        let (address, parts) = (Address::Own(0), parts.iter().copied().cloned().collect());
        let mut matrix = Matrix { address, count, rows, columns, encoding, parts, cut, order };
        matrix.address = Address::Own(self.reserve(count * matrix.bytes_each()));
        self.section.weights.push(Weight::Matrix(matrix.clone()));
        matrix
    }

    /// The kernels for up to `few` rows, up to `some` rows, and more. Fragments of f32 take twice
    /// the registers, so that precision has narrower streams and no tiles.
    pub(super) fn tilings(
        &self,
        few: u64,
        some: u64,
        tile: u64,
    ) -> Vec<(Tiling, RangeInclusive<u32>)> {
        let (few, some) = (few as u32, some.max(few) as u32);
        match self.graph.precision {
            Precision::Bf16 => vec![
                (Tiling::Stream(8), 1..=few),
                (Tiling::Stream(32), few + 1..=some),
                (Tiling::Tiled(tile), some + 1..=u32::MAX),
            ],
            Precision::F32 => {
                vec![(Tiling::Stream(8), 1..=few), (Tiling::Stream(16), few + 1..=u32::MAX)]
            }
        }
    }

    /// Multiplies every row, or every sample's row, by each of the product's matrices.
    pub(super) fn multiply(&mut self, product: &Product, input: Input, count: Count) {
        let Input { mut values, norm } = input;
        let row_bytes = values.width * self.precision.bytes();
        let fused = norm.is_some() && FUSED_ROWS * row_bytes <= 64 << 10;
        if norm.is_some() {
            let first = if fused { FUSED_ROWS + 1 } else { 1 };
            values = self.normalise(input, count, first as u32);
        }
        // Tiles pay off once there are enough of them for most multiprocessors.
        let tiles = product.used * product.matrix.strips().div_ceil(4 * product.strips_a_warp());
        let (few, some) = (if fused { FUSED_ROWS } else { 8 }, if tiles >= 96 { 32 } else { 128 });
        for (tiling, when) in self.tilings(few, some, 128) {
            let (source, staged) = if fused && *when.start() == 1 {
                let mut source = self.normalising(input, count);
                source.shape += &shape![FUSED_ROWS = FUSED_ROWS];
                (source, FUSED_ROWS * row_bytes)
            } else {
                let fields = vec![self.count(count), at(values)];
                (Operand { template: "Rows", shape: shape![IN_STRIDE = values.stride], fields }, 0)
            };
            let blocks = Extent::every(tiling.rows());
            let across = [1, product.matrix.count];
            let call = Call { count, when, blocks, across, arguments: Vec::new() };
            self.matmul(product, source, staged, tiling, call);
        }
    }

    fn normalising(&self, input: Input, count: Count) -> Operand {
        let norm = input.norm.expect("the input has a norm");
        Operand {
            template: "Normalising",
            shape: shape![
                IN_WIDTH = input.values.width,
                IN_STRIDE = input.values.stride,
                EPS = norm.eps,
                SAMPLED = count == Count::Samples,
            ],
            fields: vec![
                self.count(count),
                Argument::Scratch(self.buffers.samples),
                at(input.values),
                Argument::Weight(norm.gain),
            ],
        }
    }

    /// Normalises `input` into a temporary, in steps whose count is at least `first`.
    pub(super) fn normalise(&mut self, input: Input, count: Count, first: u32) -> Values {
        let rows = if count == Count::Samples { self.batch } else { self.chunk };
        let out = self.temporary(rows, input.values.width, self.precision);
        let Operand { shape, mut fields, .. } = self.normalising(input, count);
        fields.push(at(out));
        let call = Call { count, when: first..=u32::MAX, ..Call::rows(1, fields) };
        self.launch("normalise", Instance::new(File::Norm, "Normalise", NORM_THREADS, shape), call);
        out
    }

    /// Adds one kernel's launch, filling in `call`'s y and arguments. The source keeps `staged`
    /// bytes in shared memory.
    pub(super) fn matmul(
        &mut self,
        product: &Product,
        source: Operand,
        staged: u64,
        tiling: Tiling,
        mut call: Call,
    ) {
        let (matrix, epilogue) = (product.matrix, &product.epilogue);
        let (segment, segments) = product.split();
        let plan = match tiling {
            Tiling::Stream(rows) => self.stream(product, rows, staged),
            Tiling::Tiled(rows) => self.tiled(product, rows),
        };
        let common = shape![
            BIAS = product.bias.is_some(),
            SEGMENT_CHUNKS = segment,
            SEGMENTS = segments,
            BLOCK_ITEMS = tiling.rows(),
            BLOCK_STRIPS = plan.strips,
        ];
        let (file, template, kind) = match tiling {
            Tiling::Stream(_) => (File::Stream, "StreamMatmul", "stream"),
            Tiling::Tiled(_) => (File::Tiled, "TiledMatmul", "tiled"),
        };
        let instance = Instance {
            file,
            template: format!(
                "{template}<Shape, {}<Shape>, {}<Shape>>",
                source.template, epilogue.template
            ),
            shape: [packed(matrix), common, plan.shape, source.shape, epilogue.shape.clone()]
                .concat(),
            threads: plan.threads,
            shared_bytes: plan.shared_bytes,
            parameter_bytes: 0,
        };
        call.across[0] = matrix.strips().div_ceil(plan.strips);
        call.arguments = vec![Argument::Weight(matrix.address), optional(product.bias)];
        call.arguments.extend(source.fields.iter().chain(&epilogue.fields));
        let label = format!("matmul_{}_{kind}{}", product.label, tiling.rows());
        self.launch(&label, instance, call);
    }

    fn stream(&self, product: &Product, rows: u64, staged: u64) -> BlockPlan {
        let (segment, segments) = product.split();
        let strips = 4u64.div_ceil(segments);
        let warps = strips * segments;
        // A warp keeps 8 KiB in flight, where its registers allow.
        let depth = match (self.graph.precision, rows) {
            (Precision::Bf16, 8) => (8192 / product.chunk_bytes()).min(8),
            (Precision::Bf16, _) => 4,
            (Precision::F32, _) => 1,
        };
        let sums = if segments > 1 { warps * STRIP * rows * 4 } else { 0 };
        let shape = shape![DEPTH = depth.min(segment)];
        BlockPlan { strips, threads: 32 * warps, shared_bytes: sums + staged, shape }
    }

    fn tiled(&self, product: &Product, rows: u64) -> BlockPlan {
        // Eight warps, each over 64 rows of the step.
        let warp_strips = if rows == 128 { product.strips_a_warp() } else { 1 };
        let strips = 8 / (rows / 64) * warp_strips;
        let chunk_bytes = strips * product.chunk_bytes() + rows * STRIP * 2;
        let stages = |chunks: u64| (self.shared_limit() / (chunks * chunk_bytes)).min(4);
        let chunks = [4, 2].into_iter().find(|&chunks| stages(chunks) >= 3).unwrap_or(1);
        BlockPlan {
            strips,
            threads: 256,
            shared_bytes: stages(chunks) * chunks * chunk_bytes,
            shape: shape![
                WARP_STRIPS = warp_strips,
                STAGE_CHUNKS = chunks,
                STAGES = stages(chunks)
            ],
        }
    }
}

/// What one block of a matmul covers and needs.
struct BlockPlan {
    strips: u64,
    threads: u64,
    shared_bytes: u64,
    shape: String,
}
