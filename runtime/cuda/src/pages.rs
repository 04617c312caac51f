//! Scrubs pages, and discards, exports and imports their rows. Lists of pages travel as kernel
//! parameters, so a scrub or a discard needs no staging buffer and never makes the host wait.

use plimsoll_capacity::{Capacity, Keep};
use plimsoll_cuda_program::{Argument, Program, wire};
use plimsoll_engine::backend::{BackendInfo, Fault, Fill, TransferError};
use plimsoll_engine::faults::check_stamps;
use plimsoll_engine::step::{PageRef, Step};

use crate::device::{Device, Placement};
use crate::driver::Pinned;

/// The most rows' bytes that one launch moves, unless one page is larger.
const STAGED_BYTES: u64 = 16 << 20;

/// Where rows start in the staging buffer, after a word for each page that was checked.
const FIRST_ROW: usize = 4 * wire::PAGES_A_LAUNCH;

/// As in `kernels/pages.cu`.
#[derive(Clone, Copy)]
enum Action {
    CheckWritten,
    CheckEmpty,
    Export,
    Import,
}

fn word(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

fn listed(pages: &[PageRef]) -> Vec<u64> {
    pages.iter().map(|page| word(page.id, page.generation)).collect()
}

/// `fields`, and then `list` at its full length.
fn parameter(fields: &[u64], list: &[u64]) -> Vec<u64> {
    let mut all = [fields, list].concat();
    all.resize(fields.len() + wire::PAGES_A_LAUNCH, 0);
    all
}

/// The first fields of every kernel here: where a layer's rows and stamps are, and its group's layers.
fn cache(device: &Device, placement: &Placement, group: usize) -> [u64; 3] {
    [Argument::Rows, Argument::Stamps(group), Argument::Layers(group)]
        .map(|it| device.field(it, placement))
}

/// The pool of every device.
pub struct Pool<'a> {
    pub program: &'a Program,
    pub devices: &'a [Device],
    pub info: &'a BackendInfo,
    pub staging: &'a mut Pinned,
}

/// The size of the staging buffer.
pub fn staging_bytes(program: &Program, capacity: &Capacity) -> u64 {
    let sizes = program.blocks.iter().map(|block| program.page_rows(block.group) * block.row_bytes);
    let page_bytes = sizes.max().unwrap_or(0);
    let pages = capacity.groups().iter().map(|group| group.allocated().0).fold(0, u64::max);
    let pages = pages.min(wire::PAGES_A_LAUNCH as u64);
    FIRST_ROW as u64 + (pages * page_bytes).min(STAGED_BYTES).max(page_bytes)
}

/// One layer's part of a transfer.
struct Layer<'a> {
    device: &'a Device,
    placement: &'a Placement,
    group: usize,
    row_bytes: usize,
    page_rows: usize,
    /// The rows that a state has taken in; zero for a layer that keeps rows.
    taken: usize,
    /// The pages that one launch can move.
    at_once: usize,
}

impl<'a> Pool<'a> {
    pub fn scrub(&self, group: usize, pages: &[PageRef], fill: Fill) -> Result<(), Fault> {
        if !self.info.has_pages(group, pages) {
            return Err(Fault("the engine asked to scrub a page outside the pool".to_owned()));
        }
        let fill = match fill {
            Fill::Zero => 0,
            Fill::NaN => u32::MAX.into(),
            Fill::Keep => u64::MAX,
        };
        // SAFETY: these are the setting and the entries of `Scrub`, and the pages are in the pool.
        unsafe { self.in_every_layer(self.program.scrub, group, fill, &listed(pages), 1) }
    }

    /// Queues the zeroing and unstamping of the rows that a step's spans discard.
    ///
    /// # Safety
    /// The step has passed its check.
    pub unsafe fn discard(&self, step: &Step) -> Result<(), Fault> {
        let (page, kernel) = (self.program.page, self.program.discard);
        for group in
            (0..self.program.groups.len()).filter(|&it| self.program.groups[it] != Keep::Latest)
        {
            let mut list = Vec::new();
            for span in step.spans.iter().filter(|span| span.discard > 0) {
                let own =
                    step.table(span, group, page as usize).page((span.position / page) as usize);
                let kept = span.position % page;
                list.extend([word(own.id, own.generation), word(kept, kept + span.discard)]);
            }
            // SAFETY: these are the setting and the entries of `Discard`, and the check found the pages
            // in the pool and the rows in their pages.
            unsafe { self.in_every_layer(kernel, group, check_stamps().into(), &list, 2) }?;
        }
        Ok(())
    }

    /// Launches a kernel on each entry of `list`, which has `words` words, in a group's every layer.
    ///
    /// # Safety
    /// The kernel's parameter is `Scrub`'s but for the meaning of `setting` and of the entries, and
    /// those are valid for it.
    unsafe fn in_every_layer(
        &self,
        kernel: usize,
        group: usize,
        setting: u64,
        list: &[u64],
        words: usize,
    ) -> Result<(), Fault> {
        let pages = self.info.capacity.groups()[group].allocated().0;
        for device in self.devices.iter().filter(|_| !list.is_empty()) {
            let layers: Vec<_> =
                device.sections(self.program).filter(|(_, at)| at.layer.is_some()).collect();
            let runs =
                layers.chunk_by(|(a, _), (b, _)| (a.group, a.row_bytes) == (b.group, b.row_bytes));
            for run in runs.filter(|run| run[0].0.group == group) {
                let (section, first) = run[0];
                let page_bytes = self.program.page_rows(group) * section.row_bytes;
                let fields =
                    [cache(device, first, group), [page_bytes, pages * page_bytes, setting]]
                        .concat();
                for list in list.chunks(wire::PAGES_A_LAUNCH) {
                    let grid = [(list.len() / words) as u32, run.len() as u32, 1];
                    // SAFETY: the caller's promise.
                    unsafe {
                        device.functions[kernel].launch(grid, &parameter(&fields, list), false)
                    }?;
                }
            }
        }
        Ok(())
    }

    pub fn export(
        &mut self,
        pages: &[PageRef],
        layer: usize,
        rows: usize,
        out: &mut [u8],
    ) -> Result<(), TransferError> {
        let layer = self.begin(pages, layer, rows, out.len(), Action::CheckWritten)?;
        let piece_bytes = layer.at_once * layer.page_rows * layer.row_bytes;
        for (pages, piece) in pages.chunks(layer.at_once).zip(out.chunks_mut(piece_bytes)) {
            self.run(&layer, pages, piece.len() / layer.row_bytes, Action::Export)?;
            piece.copy_from_slice(&self.staging.bytes()[FIRST_ROW..][..piece.len()]);
        }
        Ok(())
    }

    pub fn import(
        &mut self,
        pages: &[PageRef],
        layer: usize,
        rows: usize,
        data: &[u8],
    ) -> Result<(), TransferError> {
        let layer = self.begin(pages, layer, rows, data.len(), Action::CheckEmpty)?;
        let piece_bytes = layer.at_once * layer.page_rows * layer.row_bytes;
        for (pages, piece) in pages.chunks(layer.at_once).zip(data.chunks(piece_bytes)) {
            self.staging.bytes()[FIRST_ROW..][..piece.len()].copy_from_slice(piece);
            self.run(&layer, pages, piece.len() / layer.row_bytes, Action::Import)?;
        }
        Ok(())
    }

    /// Checks a transfer's shape, and then on the device the stamp of its every page.
    fn begin(
        &mut self,
        pages: &[PageRef],
        layer: usize,
        rows: usize,
        bytes: usize,
        check: Action,
    ) -> Result<Layer<'a>, TransferError> {
        let found = self.devices.iter().find_map(|device| Some((device, device.layer(layer)?)));
        let (device, placement) = found.ok_or(TransferError::Shape)?;
        let (group, row_bytes) =
            (self.program.block(layer).group, self.program.block(layer).row_bytes as usize);
        let (keep, page) = (self.program.groups[group], self.program.page_rows(group) as usize);
        let (taken, rows) = (if keep == Keep::Latest { rows } else { 0 }, keep.moved(rows));
        let pages = pages.get(..rows.div_ceil(page)).ok_or(TransferError::Shape)?;
        if !self.info.has_pages(group, pages) || rows.checked_mul(row_bytes) != Some(bytes) {
            return Err(TransferError::Shape);
        }
        let at_once = (self.staging.bytes().len() - FIRST_ROW) / (page * row_bytes);
        let layer = Layer {
            device,
            placement,
            group,
            row_bytes,
            page_rows: page,
            taken,
            at_once: at_once.min(wire::PAGES_A_LAUNCH),
        };
        if check_stamps() {
            let firsts = (0..rows).step_by(wire::PAGES_A_LAUNCH * page);
            for (pages, first) in pages.chunks(wire::PAGES_A_LAUNCH).zip(firsts) {
                self.run(&layer, pages, (rows - first).min(pages.len() * page), check)?;
                if self.staging.words()[..pages.len()].iter().any(|&wrong| wrong != 0) {
                    return Err(TransferError::Stamp);
                }
            }
        }
        Ok(layer)
    }

    /// Runs the transfer kernel on the first `rows` rows of `pages`, and waits for it.
    fn run(
        &mut self,
        layer: &Layer,
        pages: &[PageRef],
        rows: usize,
        action: Action,
    ) -> Result<(), Fault> {
        let Layer { device, placement, group, row_bytes, page_rows, taken, .. } = *layer;
        let pages = &pages[..rows.div_ceil(page_rows)];
        let [first_row, stamps, layers] = cache(device, placement, group);
        let fields = [
            first_row,
            stamps,
            layers,
            row_bytes as u64,
            rows as u64,
            taken as u64,
            action as u64,
            self.staging.address() + FIRST_ROW as u64,
            self.staging.address(),
        ];
        let function = &device.functions[self.program.transfer];
        // SAFETY: these are the fields of `Transfer`. `begin` found the pages in the pool and sized
        // the pieces for the staging buffer, which the host leaves alone until the wait ends.
        let launched = unsafe {
            function.launch([pages.len() as u32, 1, 1], &parameter(&fields, &listed(pages)), false)
        };
        launched.and(device.gpu.synchronise())
    }
}
