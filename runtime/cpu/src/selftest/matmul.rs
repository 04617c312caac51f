//! Checks the products with each form of panel.

use plimsoll_checkpoint::Weights;
use plimsoll_cpu_layout::{Format, Need, PANEL};
use plimsoll_ir::plain::formulas::quantise_inputs;
use plimsoll_ir::{Element, Encoding, Matrix, Scales, Stored};

use super::rig::{EXACT, Rig, products, wide};
use crate::kernels::{Kernels, Sides};
use crate::memory::{Region, Rows};
use crate::pack::{self, Cut};
use crate::packed::{Packed, Unit, sides};
use crate::{Error, Precision, compact};

const PANELS: usize = 3;
const OUTPUTS: usize = PANELS * PANEL;
/// Every size of tile, and both sides of the choice between decoding panels and expanding them.
const BATCHES: [usize; 15] = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 13, 15, 17, ROWS];
/// More than the planned scratch holds at once when they are widened.
const ROWS: usize = 37;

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
    // Two items, of which the second may use what the first left in the lane.
    for panels in [PANELS - 1..PANELS, 0..PANELS - 1] {
        let sides = Sides { out: sides.out.wrapping_add(panels.start * PANEL), ..sides };
        let again = panels.start == 0;
        let unit = Unit { rows: 0..rows, panels, ahead: matrix.ahead(0..1), again };
        // SAFETY: both sides have these sizes, and the lane is this call's.
        unsafe { matrix.multiply(kernels, lane.part(0, need.lane), sides, &unit) };
    }
    Ok(out)
}

/// A name for each kind of panel and of scale, and a matrix of it.
pub fn kinds(inputs: usize, precision: Precision) -> Vec<(&'static str, Matrix)> {
    let made =
        |encoding| Matrix::whole("selftest.weight", [OUTPUTS as u64, inputs as u64], encoding);
    let stored = |stored: Stored| made(stored.encoding).stored_as(stored);
    let mut kinds = vec![
        ("plain", made(Encoding::plain(precision.element()))),
        ("fp8", stored(Stored::BLOCK_FP8)),
        ("fp8 by row", stored(Stored::fp8([1, Scales::WHOLE]))),
        ("int4", made(Encoding::INT4)),
        ("int4 in wide groups", stored(Stored::int4(96, Element::F32))),
        ("awq", stored(Stored::awq(128))),
        ("mxfp4", stored(Stored::MXFP4)),
    ];
    kinds.extend((precision == Precision::Bf16).then(|| ("int8", made(Encoding::INT8))));
    kinds
}

pub fn check(rig: &mut Rig, kind: &str, whole: &Matrix) -> Result<(), Error> {
    let (kernels, precision) = (rig.kernels, rig.kernels.precision);
    let (checkpoint, format, inputs) =
        (Weights::random(7), Format::of(whole), whole.columns as usize);
    let source = checkpoint.matrix(whole, 0, 0)?;
    let (plain, _memory) = matrix(inputs, format, format.panel(inputs, precision.bytes()))?;
    let (compacted, _compact_memory) = matrix(inputs, format, compact::panel_bytes(inputs))?;
    let compacts = format == Format::Plain && kernels.compacts;
    let mut weights = vec![0.0; OUTPUTS * inputs];
    for (index, weights) in weights.chunks_mut(PANEL * inputs).enumerate() {
        // SAFETY: the regions hold that many panels.
        let (panel, smaller) =
            unsafe { (plain.panels.write(index), compacted.panels.write(index)) };
        Cut { matrix: &source, first: index * PANEL }.pack(format, precision, panel)?;
        if compacts && !with_one_rare_weight(panel, rig.bits(), smaller) {
            return Err(Error::Plan("the room in a compact panel"));
        }
        for (output, row) in weights.chunks_mut(inputs).enumerate() {
            if format == Format::Plain {
                pack::read_output(panel, format, precision, output, row);
            } else {
                let numbers = source.coded(index * PANEL + output)?.numbers();
                row.iter_mut().zip(numbers).for_each(|(weight, number)| *weight = number as f32);
            }
        }
    }

    let (left, mut words) = rig.operand(ROWS * inputs, 1.0);
    let (all, name) = (product(kernels, &plain, &mut words, ROWS)?, format!("matmul ({kind})"));
    let mut left = wide(&left);
    if let Some(scales) = whole.encoding.scales.filter(|scales| scales.inputs) {
        quantise_inputs(&mut left, scales);
    }
    if whole.encoding.is_rounded() {
        weights = rig.values(&rig.words(&weights));
    }
    rig.compare(&name, &all, &products(&left, &wide(&weights), inputs), EXACT);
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

#[cfg(test)]
mod tests {
    use super::*;

    /// One row times a matrix whose 64 inputs all weigh `weight`, on every instruction set.
    fn integer_products(weight: f32, row: [f32; 64]) -> Vec<f32> {
        let (packed, _memory) = matrix(64, Format::Int8, Format::Int8.panel(64, 2)).unwrap();
        let rows =
            vec![plimsoll_ir::Coded::quantise(&[weight; 64], Encoding::INT8).unwrap(); PANEL];
        for index in 0..PANELS {
            // SAFETY: the region holds that many panels.
            pack::pack_coded(&rows, Format::Int8, unsafe { packed.panels.write(index) }).unwrap();
        }
        let run = |kernels: &Kernels| {
            let mut words = Rig::new(kernels).words(&row).repeat(ROWS);
            product(kernels, &packed, &mut words, 1).unwrap()
        };
        Kernels::available(Precision::Bf16).iter().flat_map(run).collect()
    }

    #[test]
    fn the_largest_integers_of_either_sign_do_not_saturate() {
        for (weight, value) in [(127.0, 127.0), (-127.0, 127.0), (127.0, -127.0), (-127.0, -127.0)]
        {
            let sums = integer_products(weight, [value; 64]);
            assert!(sums.iter().all(|&sum| sum == 64.0 * weight * value), "{sums:?}");
        }
    }

    #[test]
    fn quantising_hides_no_value_that_is_not_finite_and_makes_none() {
        for at in [0, 15, 16, 63] {
            let row = |odd: f32| std::array::from_fn(|index| if index == at { odd } else { 0.0 });
            for odd in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
                assert!(integer_products(1.0, row(odd)).iter().all(|sum| sum.is_nan()), "{odd}");
            }
            for tiny in [0.0, 1e-39, f32::MIN_POSITIVE] {
                assert!(integer_products(1.0, row(tiny)).iter().all(|&sum| sum == 0.0), "{tiny}");
            }
        }
    }
}
