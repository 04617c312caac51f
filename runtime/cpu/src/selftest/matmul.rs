//! Checks the products with each form of panel.

use plimsoll_capacity::cpu::{Format, Need, PANEL};
use plimsoll_checkpoint::Weights;

use super::rig::{EXACT, Rig};
use super::twins;
use crate::kernels::Kernels;
use crate::memory::{Region, Rows};
use crate::pack::{self, Cut, Source};
use crate::packed::{Packed, Unit, sides};
use crate::{Error, Precision, compact};

const PANELS: usize = 3;
const OUTPUTS: usize = PANELS * PANEL;
/// Every size of tile, and both sides of the choice between decoding panels and expanding them.
const BATCHES: [usize; 9] = [1, 2, 3, 4, 5, 6, 7, 17, ROWS];
const ROWS: usize = 29;

/// A matrix of `PANELS` panels of `size` bytes, and the memory that it is in.
fn matrix(inputs: usize, format: Format, size: usize) -> Result<(Packed, Region), Error> {
    let region = Region::new("the self-test", PANELS * size)?;
    let panels = Rows { start: region.start(), stride: size, width: size };
    Ok((
        Packed { panels, count: PANELS, inputs, format, compact: false, group: None, order: None },
        region,
    ))
}

fn product(
    kernels: &Kernels,
    matrix: &Packed,
    left: &mut [u32],
    rows: usize,
) -> Result<Vec<f32>, Error> {
    let need = Need::multiply(matrix.inputs, 0, matrix.format, kernels.precision.bytes());
    let (lane, mut out) =
        (Region::new("the self-test", need.lane)?, vec![f32::NAN; rows * OUTPUTS]);
    let sides = sides(Rows::over(left, left.len() / ROWS), Rows::over(&mut out, OUTPUTS));
    let unit = Unit { rows: 0..rows, panels: 0..PANELS, ahead: matrix.ahead(0..1) };
    // SAFETY: both sides have these sizes, and the lane is this call's.
    unsafe { matrix.multiply(kernels, lane.part(0, need.lane), sides, &unit) };
    Ok(out)
}

pub fn check(rig: &mut Rig, format: Format, inputs: usize) -> Result<(), Error> {
    let (kernels, precision) = (rig.kernels, rig.kernels.precision);
    let checkpoint = Weights::random(7);
    let source = Source::open(&checkpoint, "selftest.weight".into(), OUTPUTS, inputs, format)?;
    let (plain, _memory) = matrix(inputs, format, format.panel(inputs, precision.bytes()))?;
    let (compacted, _compact_memory) = matrix(inputs, format, compact::panel_bytes(inputs))?;
    let compacts = (format, precision) == (Format::Plain, Precision::Bf16);
    let mut weights = vec![0.0; OUTPUTS * inputs];
    for (index, weights) in weights.chunks_mut(PANEL * inputs).enumerate() {
        // SAFETY: the regions hold that many panels.
        let (panel, smaller) =
            unsafe { (plain.panels.write(index), compacted.panels.write(index)) };
        source.pack(Cut::Rows { first: index * PANEL }, inputs, format, precision, panel)?;
        if compacts && !with_one_rare_weight(panel, rig.bits(), smaller) {
            return Err(Error::Plan("the room in a compact panel"));
        }
        for (output, row) in weights.chunks_mut(inputs).enumerate() {
            pack::read_output(panel, format, precision, output, row);
        }
    }

    let (left, mut words) = rig.operand(ROWS * inputs, 1.0);
    let (all, name) = (
        product(kernels, &plain, &mut words, ROWS)?,
        format!("matmul ({format:?})").to_lowercase(),
    );
    rig.compare(
        &name,
        &all,
        &twins::products(&left, &rig.values(&rig.words(&weights)), inputs),
        EXACT,
    );
    for rows in BATCHES {
        let wanted = &all[..rows * OUTPUTS];
        rig.same(
            &format!("{name}, in any batch"),
            &product(kernels, &plain, &mut words, rows)?,
            wanted,
        );
        if compacts {
            let compacted = Packed { compact: true, ..compacted };
            rig.same(
                "matmul (compact), in any batch",
                &product(kernels, &compacted, &mut words, rows)?,
                wanted,
            );
        }
    }
    Ok(())
}

/// Gives `panel`'s high bytes eight magnitudes, but for one weight, and compresses it.
fn with_one_rare_weight(panel: &mut [u8], random: u32, compact: &mut [u8]) -> bool {
    let values = panel.as_chunks_mut::<2>().0;
    values.iter_mut().for_each(|[low, high]| *high = *high & 0x80 | (0x38 + *low % 8));
    values[random as usize % values.len()][1] = 0xC1;
    compact::compress(panel, compact)
}
