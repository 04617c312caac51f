//! Checks of the kernels that stamp, scrub and move pages.

use plimsoll_cuda_program::Format;
use plimsoll_engine::backend::{Fault, Fill, TransferError};

use super::bench::{Bench, Trial, refused, to_bytes, unless, with_generation};
use crate::device::Device;

/// Imports, exports and scrubs the pool's last pages in the device's last layer. What is in them is
/// also read directly, at an offset that the host works out in 64 bits.
pub fn moves(bench: &mut Bench, device: &Device) -> Result<f64, Fault> {
    let program = bench.pool.program;
    let layer = program.stages[device.stage].layers.end - 1;
    let start = device.layer(layer).expect("the layer is the device's").rows;
    let (rows, row_bytes) = (program.page as usize + 1, program.block(layer).row_bytes as usize);
    let page_bytes = program.page as usize * row_bytes;
    let pages = bench.pages(2)?;
    let first_page =
        || device.pool.read(start + u64::from(pages[0].id) * page_bytes as u64, page_bytes as u64);

    let data = to_bytes(Format::F32, &bench.noise((rows * row_bytes / 4) as u64, Format::F32));
    let mut back = vec![0; data.len() + row_bytes];
    let pool = &mut bench.pool;
    pool.import(&pages, layer, rows, &data).map_err(refused)?;
    pool.export(&pages, layer, rows, &mut back[..data.len()]).map_err(refused)?;
    let mut right = back[..data.len()] == data && first_page()? == data[..page_bytes];
    if plimsoll_engine::faults::check_stamps() {
        let stale = [pages[0], with_generation(pages[1], 0)];
        let refusals = [
            pool.export(&pages, layer, rows + 1, &mut back),
            pool.export(&stale, layer, rows, &mut back[..data.len()]),
            pool.import(&pages, layer, rows, &data),
        ];
        right &= refusals.iter().all(|refusal| *refusal == Err(TransferError::Stamp));
    }
    for (fill, byte) in [(Fill::NaN, 0xff), (Fill::Zero, 0)] {
        pool.scrub(&pages, fill)?;
        right &= first_page()?.iter().all(|&found| found == byte);
    }
    Ok(unless(right))
}

/// Three spans: a sound one, one with a stale generation, and one that claims an unwritten row.
pub fn stamps(trial: &mut Trial) -> Result<f64, Fault> {
    let claim = u32::from(trial.program().context > 1);
    let cases = [(0, false), (0, true), (claim, false)];
    let mut right = true;
    for cases in cases.chunks(trial.size.min(trial.bench.pool.pages as u32) as usize) {
        trial.plan(&cases.iter().map(|&(position, _)| (position, 1)).collect::<Vec<_>>())?;
        for (page, &(_, stale)) in trial.step.pages.iter_mut().zip(cases) {
            page.generation += u32::from(stale);
        }
        trial.begin()?;
        trial.run()?;
        let flags = trial.read_words(trial.program().buffers.bad, cases.len() as u64)?;
        let checked = plimsoll_engine::faults::check_stamps();
        let wanted =
            cases.iter().map(|&(position, stale)| u32::from(checked && (stale || position > 0)));
        right &= wanted.eq(flags);
    }
    Ok(unless(right))
}
