//! What the twins work with: made-up steps, random inputs, and reads of the device's memory.

use std::collections::{BTreeMap, BTreeSet};

use half::bf16;
use plimsoll_cuda_program::meaning::{Meaning, Norm, Rope};
use plimsoll_cuda_program::{Address, Format, Matrix, Op, Program, STRIP, Values};
use plimsoll_engine::backend::{Depth, Fault, Fill, TransferError};
use plimsoll_engine::step::{PageRef, Span, Step};

use crate::device::{Counts, Device, Placement};
use crate::encode::encode;
use crate::pack::{number, unpack_row};
use crate::pages::Pool;

/// Rows of numbers.
pub type Table = Vec<Vec<f32>>;

pub fn with_generation(page: PageRef, generation: u32) -> PageRef {
    PageRef { generation, ..page }
}

pub fn refused(error: TransferError) -> Fault {
    match error {
        TransferError::Fault(fault) => fault,
        other => Fault(format!("the self-test could not move KV rows: {other}")),
    }
}

/// `value` as `format` stores it.
pub fn rounded(format: Format, value: f32) -> f32 {
    if format == Format::Bf16 { bf16::from_f32(value).to_f32() } else { value }
}

pub fn to_bytes(format: Format, values: &[f32]) -> Vec<u8> {
    match format {
        Format::Bf16 => {
            values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect()
        }
        _ => crate::upload::little_endian(values),
    }
}

pub fn from_bytes(format: Format, bytes: &[u8]) -> Vec<f32> {
    bytes.chunks_exact(format.bytes() as usize).map(|bytes| number(format, bytes)).collect()
}

pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let run = |(a, b): (&[f32], &[f32])| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    a.chunks(32).zip(b.chunks(32)).map(run).map(f64::from).sum::<f64>() as f32
}

pub fn rms_norm(values: &mut [f32], gain: &[f32], eps: f32) {
    let scale = (dot(values, values) / values.len() as f32 + eps).sqrt().recip();
    values.iter_mut().zip(gain).for_each(|(value, gain)| *value *= scale * gain);
}

/// Turns the first values of `values`.
pub fn rotate(values: &mut [f32], rope: &Rope, position: u32) {
    for (pair, frequency) in rope.frequencies.iter().enumerate() {
        let (sine, cosine) = f64::from(position as f32 * frequency).sin_cos();
        let (sine, cosine) = (sine as f32 * rope.amplitude, cosine as f32 * rope.amplitude);
        let (i, j) = if rope.neighbours {
            (2 * pair, 2 * pair + 1)
        } else {
            (pair, pair + rope.frequencies.len())
        };
        (values[i], values[j]) =
            (values[i] * cosine - values[j] * sine, values[j] * cosine + values[i] * sine);
    }
}

/// What the device found, beside what the twin wanted.
#[derive(Default)]
pub struct Comparison(Vec<(f32, f32)>);

impl Comparison {
    pub fn push(&mut self, found: f32, wanted: f32) {
        self.0.push((found, wanted));
    }

    pub fn extend(&mut self, found: &[f32], wanted: &[f32]) {
        self.0.extend(found.iter().copied().zip(wanted.iter().copied()));
    }

    /// The largest error. It is infinite for NaN, and if nothing was compared.
    pub fn error(&self) -> f64 {
        let squares: f64 = self.0.iter().map(|&(_, wanted)| f64::from(wanted).powi(2)).sum();
        let typical = (squares / self.0.len() as f64).sqrt().max(f64::MIN_POSITIVE);
        let error = |&(found, wanted): &(f32, f32)| {
            let error = f64::from((found - wanted).abs()) / (f64::from(wanted.abs()) + typical);
            if error.is_nan() { f64::INFINITY } else { error }
        };
        self.0.iter().map(error).reduce(f64::max).unwrap_or(f64::INFINITY)
    }
}

/// The error of a result that is either right or not.
pub fn unless(right: bool) -> f64 {
    if right { 0.0 } else { f64::INFINITY }
}

/// What lasts from trial to trial.
pub struct Bench<'a> {
    pub pool: Pool<'a>,
    pub depth: Depth,
    state: u64,
    generation: u32,
    /// How many pages have been used, from the end of the pool, where offsets are largest.
    reach: u32,
    image: Vec<u32>,
}

impl<'a> Bench<'a> {
    pub fn new(pool: Pool<'a>, depth: Depth) -> Bench<'a> {
        let image = vec![0; ((pool.program.buffers.end - pool.program.buffers.bad) / 4) as usize];
        Bench { pool, depth, state: 1, generation: 0, reach: 0, image }
    }

    /// SplitMix64.
    pub fn below(&mut self, bound: u64) -> u64 {
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.state ^ self.state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (((mixed ^ mixed >> 31) as u128 * u128::from(bound)) >> 64) as u64
    }

    /// Values from −2 to 2 that `format` can hold.
    pub fn noise(&mut self, count: u64, format: Format) -> Vec<f32> {
        (0..count)
            .map(|_| rounded(format, self.below(1 << 24) as f32 / (1 << 22) as f32 - 2.0))
            .collect()
    }

    /// Empties `count` pages and gives them a new generation.
    pub fn pages(&mut self, count: u32) -> Result<Vec<PageRef>, Fault> {
        self.generation += 1;
        self.reach = self.reach.max(count);
        let pages = self.used()[..count as usize].to_vec();
        self.pool.scrub(&pages, Fill::Keep)?;
        Ok(pages)
    }

    /// Every page that has been handed out.
    pub fn used(&self) -> Vec<PageRef> {
        let page =
            |back| PageRef { id: (self.pool.pages - 1) as u32 - back, generation: self.generation };
        (0..self.reach).map(page).collect()
    }
}

/// One op, in one step.
pub struct Trial<'t, 'a> {
    pub bench: &'t mut Bench<'a>,
    pub device: &'a Device,
    pub placement: &'a Placement,
    op: &'a Op,
    /// How many rows to try. A small pool may hold fewer.
    pub size: u32,
    pub step: Step,
    counts: Counts,
}

impl<'t, 'a> Trial<'t, 'a> {
    pub fn new(
        bench: &'t mut Bench<'a>,
        device: &'a Device,
        placement: &'a Placement,
        op: &'a Op,
        size: u32,
    ) -> Self {
        Trial {
            bench,
            device,
            placement,
            op,
            size,
            step: Step::default(),
            counts: Counts::default(),
        }
    }

    pub fn program(&self) -> &'a Program {
        self.bench.pool.program
    }

    /// The kernels that ran, and on how many rows.
    pub fn name(&self) -> String {
        let mut names: Vec<&str> = Vec::new();
        for launch in self.op.launches.iter().filter(|launch| self.counts.applies(launch)) {
            let name = self.program().kernels[launch.kernel].name.as_str();
            if !names.contains(&name) {
                names.push(name);
            }
        }
        format!("{} ({} rows)", names.join(" + "), self.rows())
    }

    pub fn rows(&self) -> usize {
        self.step.tokens.len()
    }

    /// Each row's span and position.
    pub fn places(&self) -> Vec<(usize, u32)> {
        let rows = |(index, span): (usize, &Span)| {
            (span.position..).take(span.rows.len()).map(move |position| (index, position))
        };
        self.step.spans.iter().enumerate().flat_map(rows).collect()
    }

    /// Makes a step of these spans, each a position and a number of rows, with random tokens.
    pub fn plan(&mut self, spans: &[(u32, u32)]) -> Result<(), Fault> {
        let program = self.program();
        let mut step = Step::default();
        let (mut rows, mut pages) = (0..0, 0..0);
        for (slot, &(position, length)) in (0..).zip(spans) {
            rows = rows.end..rows.end + length;
            pages = pages.end..pages.end + (position + length).div_ceil(program.page);
            step.spans.push(Span {
                rows: rows.clone(),
                position,
                pages: pages.clone(),
                slot,
                carried: false,
            });
        }
        let random = (1..rows.end).map(|_| self.bench.below(program.vocab.into()) as u32);
        step.tokens = random.chain([program.vocab - 1]).collect();
        step.pages = self.bench.pages(pages.end)?;
        self.step = step;
        Ok(())
    }

    /// Plans `size` rows, as far as window, batch and pool allow: a span from `position`, and if
    /// there are several rows, a span of one row beside it.
    pub fn plan_rows(&mut self, position: u32) -> Result<(), Fault> {
        let Program { context, page, batch, .. } = *self.program();
        let mut room = self.bench.pool.pages.min(u32::MAX.into()) as u32;
        let mut spans = Vec::new();
        let mut left = self.size;
        while left > 0 && room > 0 && spans.len() < batch as usize {
            let most = context.min(room.saturating_mul(page));
            let spare = u32::from(left > 1 && spans.is_empty() && batch > 1);
            let rows = (left - spare).min(most);
            let position = if spans.is_empty() { position } else { 3 }.min(most - rows);
            spans.push((position, rows));
            room -= (position + rows).div_ceil(page);
            left -= rows;
        }
        self.plan(&spans)
    }

    /// Puts the step on the device, with its angles. Inputs are written after this.
    pub fn begin(&mut self) -> Result<(), Fault> {
        let (program, pages) = (self.program(), self.bench.pool.pages);
        let encoded = encode(&self.step, program, pages, &mut self.bench.image)?;
        for range in
            encoded.common.iter().chain(&encoded.sampling).filter(|range| !range.is_empty())
        {
            let [start, end] =
                [range.start, range.end].map(|at| (at - program.buffers.bad) as usize / 4);
            self.write_words(range.start, &self.bench.image[start..end])?;
        }
        self.counts = encoded.counts;
        let angles =
            program.prelude.ops.iter().filter(|op| matches!(op.meaning, Meaning::Angles { .. }));
        angles.into_iter().try_for_each(|op| self.run_op(op))
    }

    pub fn run(&self) -> Result<(), Fault> {
        self.run_op(self.op)
    }

    pub fn run_op(&self, op: &Op) -> Result<(), Fault> {
        // SAFETY: `begin` put an encoded step in place. Of an op's inputs only choices, groups and
        // selections are indices, and the twins provide valid ones.
        unsafe { self.device.queue([(op, self.placement)].into_iter(), self.counts) }?;
        self.device.gpu.synchronise()
    }

    /// Some indices below `count`, the first and last among them: up to `quick` at start-up.
    pub fn some(&mut self, count: usize, quick: usize) -> BTreeSet<usize> {
        let wanted = if self.bench.depth == Depth::Full { 4 * quick } else { quick };
        let mut chosen = BTreeSet::from([0, count - 1]);
        while chosen.len() < wanted.min(count) {
            chosen.insert(self.bench.below(count as u64) as usize);
        }
        chosen
    }

    /// Fills the step's rows of `values` with noise, and returns them.
    pub fn fill(&mut self, values: &Values) -> Result<Table, Fault> {
        let count = (self.rows() as u64 - 1) * values.stride + values.width;
        let noise = self.bench.noise(count, values.format);
        self.device.scratch.write(values.offset, &to_bytes(values.format, &noise))?;
        Ok(noise
            .chunks(values.stride as usize)
            .map(|row| row[..values.width as usize].to_vec())
            .collect())
    }

    pub fn read(&self, values: &Values, row: usize) -> Result<Vec<f32>, Fault> {
        let size = values.format.bytes();
        let offset = values.offset + row as u64 * values.stride * size;
        Ok(from_bytes(values.format, &self.device.scratch.read(offset, values.width * size)?))
    }

    pub fn write_words(&self, offset: u64, words: &[u32]) -> Result<(), Fault> {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        self.device.scratch.write(offset, &bytes)
    }

    pub fn read_words(&self, offset: u64, count: u64) -> Result<Vec<u32>, Fault> {
        let bytes = self.device.scratch.read(offset, 4 * count)?;
        Ok(bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect())
    }

    pub fn vector(&self, address: Address, length: u64) -> Result<Vec<f32>, Fault> {
        let bytes = self.device.weights.read(self.placement.offset(address), 4 * length)?;
        Ok(from_bytes(Format::F32, &bytes))
    }

    /// Rows as a matmul sees them: normalised if `norm` says so, and at the precision.
    pub fn normalised(&self, mut rows: Table, norm: Option<Norm>) -> Result<Table, Fault> {
        let Some(norm) = norm else { return Ok(rows) };
        let gain = self.vector(norm.gain, rows[0].len() as u64)?;
        for row in &mut rows {
            rms_norm(row, &gain, norm.eps);
            row.iter_mut().for_each(|value| *value = rounded(self.program().precision, *value));
        }
        Ok(rows)
    }

    /// These rows of matrix `index`, read back from the device.
    pub fn weights(
        &self,
        matrix: &Matrix,
        index: usize,
        rows: impl IntoIterator<Item = usize>,
    ) -> Result<BTreeMap<usize, Vec<f32>>, Fault> {
        let start = self.placement.offset(matrix.address) + index as u64 * matrix.bytes_each();
        let (bytes, scale_bytes) = (matrix.strip_bytes(), matrix.strip_scale_bytes());
        let mut places: Vec<_> =
            rows.into_iter().map(|row| (matrix.order.place(row as u64), row)).collect();
        places.sort_unstable();
        let (mut found, precision) = (BTreeMap::new(), self.program().precision);
        for run in places.chunk_by(|one, next| one.0 / STRIP == next.0 / STRIP) {
            let strip = run[0].0 / STRIP;
            let values = self.device.weights.read(start + strip * bytes, bytes)?;
            let scales = match scale_bytes {
                0 => Vec::new(),
                _ => self
                    .device
                    .weights
                    .read(start + matrix.strips() * bytes + strip * scale_bytes, scale_bytes)?,
            };
            for &(place, row) in run {
                // The kernels round a scaled fp8 weight to the precision.
                let weights = unpack_row(matrix, &values, &scales, place % STRIP).into_iter();
                found.insert(row, weights.map(|weight| rounded(precision, weight)).collect());
            }
        }
        Ok(found)
    }

    fn cache_shape(&self) -> (usize, usize) {
        let layer = self.placement.layer.expect("only layers have a cache");
        (layer, self.program().block(layer).row_bytes as usize)
    }

    fn split_rows(&self, bytes: &[u8]) -> Table {
        bytes
            .chunks(self.cache_shape().1)
            .map(|row| from_bytes(self.program().precision, row))
            .collect()
    }

    /// Gives each span random cached rows, up to its first row or through its last. Returns them.
    pub fn fill_cache(&mut self, with_own_rows: bool) -> Result<Vec<Table>, Fault> {
        let ((layer, row_bytes), format) = (self.cache_shape(), self.program().precision);
        let mut caches = Vec::new();
        for span in &self.step.spans {
            let rows = span.position as usize + if with_own_rows { span.rows.len() } else { 0 };
            let data = to_bytes(
                format,
                &self.bench.noise((rows * row_bytes) as u64 / format.bytes(), format),
            );
            let pages = &self.step.pages[span.pages.start as usize..span.pages.end as usize];
            self.bench.pool.import(pages, layer, rows, &data).map_err(refused)?;
            caches.push(self.split_rows(&data));
        }
        Ok(caches)
    }

    /// The cached row of each of the step's rows. Reading them checks that they were stamped.
    pub fn cached_rows(&mut self) -> Result<Table, Fault> {
        let (layer, row_bytes) = self.cache_shape();
        let mut table = Vec::new();
        for span in &self.step.spans {
            let rows = span.position as usize + span.rows.len();
            let mut data = vec![0; rows * row_bytes];
            let pages = &self.step.pages[span.pages.start as usize..span.pages.end as usize];
            self.bench.pool.export(pages, layer, rows, &mut data).map_err(refused)?;
            table.extend(self.split_rows(&data[span.position as usize * row_bytes..]));
        }
        Ok(table)
    }
}
