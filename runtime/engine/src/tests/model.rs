//! A tiny model behind the `Backend` trait. Every logit depends on every earlier row as it is found
//! in the pages, and the backend panics if the engine breaks a rule of the contract.

use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use plimsoll_capacity::{Capacity, Device, Fits, Pool, Window};
use plimsoll_engine::backend::*;
use plimsoll_engine::sampling::plain;
use plimsoll_engine::step::*;

pub const VOCAB: u32 = 67;
pub const LAYERS: usize = 2;
pub const ROW_BYTES: usize = 8;

/// A proof for a window, a pool and a page, in tokens.
pub const fn capacity<const CONTEXT: u64, const POOL: u64, const PAGE: u64>() -> Capacity {
    Fits::<
        Window<CONTEXT, CONTEXT, 1, 10_000>,
        Pool<POOL, PAGE>,
        Device<{ 1 << 40 }, 1, { 1 << 21 }, 1, 0>,
    >::PROOF
}

/// SplitMix64: the model's arithmetic, and the tests' random numbers.
pub fn mix(mut value: u64) -> u64 {
    value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, limit: usize) -> usize {
        self.0 = mix(self.0);
        (self.0 % limit as u64) as usize
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    pub fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())]
    }

    pub fn tokens(&mut self, count: usize) -> Vec<u32> {
        (0..count).map(|_| self.below(VOCAB as usize) as u32).collect()
    }
}

fn attend(rows: impl Iterator<Item = u64>) -> u64 {
    rows.fold(0, |sum, row| sum.rotate_left(5).wrapping_mul(31) ^ row)
}

fn logits(state: u64) -> Vec<f32> {
    (0..VOCAB as u64).map(|token| (mix(state ^ token) % 4096) as f32 / 512.0 - 4.0).collect()
}

/// The same model with no pages: it takes a token and gives the next logits.
#[derive(Default)]
pub struct Unpaged([Vec<u64>; LAYERS]);

impl Unpaged {
    pub fn feed(&mut self, token: u32) -> Vec<f32> {
        logits(self.0.iter_mut().fold(token as u64, |state, rows| {
            rows.push(mix(state));
            attend(rows.iter().copied())
        }))
    }
}

#[derive(Clone)]
pub struct Page {
    pub generation: u32,
    pub written: usize,
    pub rows: Vec<u64>,
}

/// What a test can see and damage while the engine owns the backend.
#[derive(Default)]
pub struct Memory {
    /// By layer, then page.
    pub pages: Vec<Vec<Page>>,
    /// The rows of each span of each step so far.
    pub steps: Vec<Vec<usize>>,
    pub carried: usize,
    pub most_in_flight: usize,
    /// Changes every answer, as a damaged weight would.
    pub drift: u64,
    pub fault: Option<Fault>,
    /// How long a step takes. It moves the rig's clock.
    pub cost: Option<fn(&Step) -> Duration>,
}

#[derive(Clone)]
pub struct Probe(Arc<Mutex<Memory>>, Arc<Mutex<Duration>>);

impl Probe {
    pub fn lock(&self) -> MutexGuard<'_, Memory> {
        self.0.lock().unwrap()
    }

    /// The time that all steps have taken. It can be read while the memory is locked.
    pub fn spent(&self) -> Duration {
        *self.1.lock().unwrap()
    }
}

pub struct Model {
    pub info: BackendInfo,
    pub probe: Probe,
    slots: Vec<u32>,
    flights: VecDeque<(Step, StepOutput)>,
}

impl Model {
    pub fn new(capacity: Capacity, rows: usize, sequences: usize) -> Model {
        let page = Page { generation: 0, written: 0, rows: vec![0; capacity.page().0 as usize] };
        let pages = vec![vec![page; capacity.managed().0 as usize]; LAYERS];
        let pool = capacity.devices()[0].pool(capacity.promise()).0;
        let info = BackendInfo {
            capacity,
            processor: "model".into(),
            description: "a test model".into(),
            vocab: VOCAB,
            limits: StepLimits { rows, sequences, slots: sequences, adjustments: VOCAB as usize },
            in_flight: 1,
            stages: 1,
            row_bytes: vec![ROW_BYTES; LAYERS],
            allocated: vec![Allocated { weights: 1, pool, scratch: 1 }],
        };
        let probe =
            Probe(Arc::new(Mutex::new(Memory { pages, ..Memory::default() })), Arc::default());
        Model { info, probe, slots: vec![0; sequences], flights: VecDeque::new() }
    }

    fn page(&self) -> usize {
        self.info.capacity.page().0 as usize
    }

    fn check(&self, step: &Step) {
        let limits = self.info.limits;
        assert!(self.flights.len() < self.info.in_flight);
        assert!((1..=limits.rows).contains(&step.tokens.len()));
        assert!(step.spans.len().max(step.samples.len()) <= limits.sequences);
        assert!(step.adjustments.len() <= limits.adjustments);
        assert!(step.tokens.iter().all(|&token| token < VOCAB));
        assert!(step.samples.is_sorted_by(|a, b| a.row < b.row));
        let (mut row, mut slots, mut written) = (0, HashSet::new(), HashSet::new());
        for span in &step.spans {
            assert!(span.rows.start == row && span.rows.end > row && slots.insert(span.slot));
            row = span.rows.end;
            let end = span.position as usize + span.rows.len();
            assert!(end as u64 <= self.info.capacity.context().0);
            assert_eq!(span.pages.len(), end.div_ceil(self.page()));
            let own = &step.pages[span.pages.start as usize..span.pages.end as usize];
            assert!(
                own[span.position as usize / self.page()..].iter().all(|p| written.insert(p.id))
            );
            assert!(!span.carried || (span.rows.len() == 1 && self.info.stages == 1));
        }
        assert_eq!(row as usize, step.tokens.len());
        for sample in &step.samples {
            assert!(step.spans[sample.span as usize].rows.contains(&sample.row));
            let own = sample.adjustments.start as usize..sample.adjustments.end as usize;
            assert!(step.adjustments[own].is_sorted_by(|a, b| a.token < b.token));
        }
    }

    /// Writes one row of each layer and returns the final state, unless a stamp is wrong.
    fn row(&self, memory: &mut Memory, pages: &[PageRef], at: usize, token: u32) -> Option<u64> {
        let (size, mut state) = (self.page(), token as u64);
        for layer in &mut memory.pages {
            let own = pages[at / size];
            let page = &mut layer[own.id as usize];
            if page.generation != own.generation || page.written != at % size {
                return None;
            }
            assert!(page.rows[at % size..].iter().all(|&row| row == 0), "a page was not zeroed");
            (page.rows[at % size], page.written) = (mix(state), at % size + 1);
            state = attend(read(layer, pages, at + 1)?.into_iter());
        }
        Some(state ^ memory.drift)
    }
}

fn read(layer: &[Page], pages: &[PageRef], rows: usize) -> Option<Vec<u64>> {
    let mut found = Vec::with_capacity(rows);
    for own in pages {
        let page = &layer[own.id as usize];
        let count = page.rows.len().min(rows - found.len());
        if count > 0 && (page.generation != own.generation || page.written < count) {
            return None;
        }
        found.extend(&page.rows[..count]);
    }
    Some(found)
}

impl Backend for Model {
    fn info(&self) -> &BackendInfo {
        &self.info
    }

    fn submit(&mut self, step: &Step) -> Result<(), Fault> {
        self.check(step);
        let probe = self.probe.clone();
        let mut memory = probe.lock();
        let mut output = StepOutput::default();
        let mut states = Vec::new();
        for span in &step.spans {
            let pages = &step.pages[span.pages.start as usize..span.pages.end as usize];
            for (at, row) in (span.position as usize..).zip(span.rows.clone()) {
                let slot = self.slots[span.slot as usize];
                let token = if span.carried { slot } else { step.tokens[row as usize] };
                states.push(self.row(&mut memory, pages, at, token));
            }
            output.bad_stamps.push(states[span.rows.start as usize..].contains(&None));
            memory.carried += usize::from(span.carried);
        }
        for sample in &step.samples {
            let sampled = plain(&logits(states[sample.row as usize].unwrap_or(0)), sample, step);
            if !matches!(sample.pick, Pick::Given(_)) {
                let slot = step.spans[sample.span as usize].slot;
                self.slots[slot as usize] = sampled.token.unwrap_or(0);
            }
            output.samples.push(sampled);
        }
        memory.steps.push(step.spans.iter().map(|span| span.rows.len()).collect());
        self.flights.push_back((step.clone(), output));
        memory.most_in_flight = memory.most_in_flight.max(self.flights.len());
        Ok(())
    }

    fn complete(&mut self, output: &mut StepOutput) -> Result<(), Fault> {
        let cost = self.probe.lock().cost.zip(self.flights.front());
        *self.probe.1.lock().unwrap() +=
            cost.map_or(Duration::ZERO, |(cost, (step, _))| cost(step));
        *output = self.flights.pop_front().expect("a step is in flight").1;
        self.probe.lock().fault.clone().map_or(Ok(()), Err)
    }

    fn scrub(&mut self, pages: &[PageRef], fill: Fill) -> Result<(), Fault> {
        assert_eq!(fill, Fill::Zero);
        assert_eq!(pages.iter().map(|page| page.id).collect::<HashSet<_>>().len(), pages.len());
        for own in pages {
            let mut busy = self.flights.iter().flat_map(|(step, _)| &step.pages);
            assert!(busy.all(|page| page.id != own.id), "a page was freed with work in flight");
            for layer in &mut self.probe.lock().pages {
                let page = &mut layer[own.id as usize];
                assert!(own.generation > page.generation, "a page kept its generation");
                (page.generation, page.written) = (own.generation, 0);
                page.rows.fill(0);
            }
        }
        Ok(())
    }

    fn export(
        &mut self,
        pages: &[PageRef],
        layer: usize,
        rows: usize,
        out: &mut [u8],
    ) -> Result<(), TransferError> {
        assert_eq!((pages.len(), out.len()), (rows.div_ceil(self.page()), rows * ROW_BYTES));
        let found =
            read(&self.probe.lock().pages[layer], pages, rows).ok_or(TransferError::Stamp)?;
        for (bytes, row) in out.chunks_mut(ROW_BYTES).zip(found) {
            bytes.copy_from_slice(&row.to_le_bytes());
        }
        Ok(())
    }

    fn import(
        &mut self,
        pages: &[PageRef],
        layer: usize,
        rows: usize,
        data: &[u8],
    ) -> Result<(), TransferError> {
        assert_eq!((pages.len(), data.len()), (rows.div_ceil(self.page()), rows * ROW_BYTES));
        let mut memory = self.probe.lock();
        for (own, data) in pages.iter().zip(data.chunks(self.page() * ROW_BYTES)) {
            let page = &mut memory.pages[layer][own.id as usize];
            if page.generation != own.generation || page.written != 0 {
                return Err(TransferError::Stamp);
            }
            for (row, bytes) in page.rows.iter_mut().zip(data.as_chunks().0) {
                *row = u64::from_le_bytes(*bytes);
            }
            page.written = data.len() / ROW_BYTES;
        }
        Ok(())
    }

    fn selftest(&mut self, _: Depth) -> Result<Vec<Check>, Fault> {
        Ok(Vec::new())
    }
}
