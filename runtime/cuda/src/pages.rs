//! Scrubs, exports and imports pages. Lists of pages travel as kernel parameters, so a scrub needs
//! no staging buffer and never makes the host wait.

use plimsoll_cuda_program::{Program, wire};
use plimsoll_engine::backend::{Fault, Fill, TransferError};
use plimsoll_engine::step::PageRef;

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

/// `fields`, and then a full list of pages.
fn parameter(fields: &[u64], pages: &[PageRef]) -> Vec<u64> {
    let pages = pages.iter().map(|page| u64::from(page.id) | u64::from(page.generation) << 32);
    let mut all: Vec<u64> = fields.iter().copied().chain(pages).collect();
    all.resize(fields.len() + wire::PAGES_A_LAUNCH, 0);
    all
}

/// The pool of every device.
pub struct Pool<'a> {
    pub program: &'a Program,
    pub devices: &'a [Device],
    /// The pages that it has.
    pub pages: u64,
    pub staging: &'a mut Pinned,
}

/// The size of the staging buffer.
pub fn staging_bytes(program: &Program, pages: u64) -> u64 {
    let row_bytes = program.blocks.iter().map(|block| block.row_bytes).max().unwrap_or(0);
    let page_bytes = u64::from(program.page) * row_bytes;
    let pages = pages.min(wire::PAGES_A_LAUNCH as u64);
    FIRST_ROW as u64 + (pages * page_bytes).min(STAGED_BYTES).max(page_bytes)
}

/// One layer's part of a transfer.
struct Layer<'a> {
    device: &'a Device,
    placement: &'a Placement,
    row_bytes: usize,
    /// The pages that one launch can move.
    at_once: usize,
}

impl<'a> Pool<'a> {
    fn holds(&self, pages: &[PageRef]) -> bool {
        pages.iter().all(|page| u64::from(page.id) < self.pages)
    }

    pub fn scrub(&self, pages: &[PageRef], fill: Fill) -> Result<(), Fault> {
        if !self.holds(pages) {
            return Err(Fault("the engine asked to scrub a page outside the pool".to_owned()));
        }
        let fill = match fill {
            Fill::Zero => 0,
            Fill::NaN => u32::MAX.into(),
            Fill::Keep => u64::MAX,
        };
        for device in self.devices {
            let layers: Vec<_> =
                device.sections(self.program).filter(|(_, at)| at.layer.is_some()).collect();
            for run in layers.chunk_by(|one, next| one.0.row_bytes == next.0.row_bytes) {
                let (section, first) = run[0];
                let page_bytes = u64::from(self.program.page) * section.row_bytes;
                let [rows, stamps] =
                    [first.rows, first.stamps].map(|at| device.pool.address(at, 0));
                let fields =
                    [rows, stamps, device.layers, page_bytes, self.pages * page_bytes, fill];
                for pages in pages.chunks(wire::PAGES_A_LAUNCH) {
                    let grid = [pages.len() as u32, run.len() as u32, 1];
                    let function = &device.functions[self.program.scrub];
                    // SAFETY: these are the fields of `Scrub`, and the pages are in the pool.
                    unsafe { function.launch(grid, &parameter(&fields, pages), false) }?;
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
        let piece_bytes = layer.at_once * self.program.page as usize * layer.row_bytes;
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
        let piece_bytes = layer.at_once * self.program.page as usize * layer.row_bytes;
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
        let (page, row_bytes) =
            (self.program.page as usize, self.program.block(layer).row_bytes as usize);
        let pages = pages.get(..rows.div_ceil(page)).ok_or(TransferError::Shape)?;
        if !self.holds(pages) || rows.checked_mul(row_bytes) != Some(bytes) {
            return Err(TransferError::Shape);
        }
        let at_once = (self.staging.bytes().len() - FIRST_ROW) / (page * row_bytes);
        let layer =
            Layer { device, placement, row_bytes, at_once: at_once.min(wire::PAGES_A_LAUNCH) };
        if plimsoll_engine::faults::check_stamps() {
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
        let Layer { device, placement, row_bytes, .. } = *layer;
        let pages = &pages[..rows.div_ceil(self.program.page as usize)];
        let fields = [
            device.pool.address(placement.rows, 0),
            device.pool.address(placement.stamps, 0),
            device.layers,
            row_bytes as u64,
            rows as u64,
            action as u64,
            self.staging.address() + FIRST_ROW as u64,
            self.staging.address(),
        ];
        let function = &device.functions[self.program.transfer];
        // SAFETY: these are the fields of `Transfer`. `begin` found the pages in the pool and sized
        // the pieces for the staging buffer, which the host leaves alone until the wait ends.
        let launched = unsafe {
            function.launch([pages.len() as u32, 1, 1], &parameter(&fields, pages), false)
        };
        launched.and(device.gpu.synchronise())
    }
}
