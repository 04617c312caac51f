//! The tensors of a quantised matrix, in each of the packings that checkpoints use.

use plimsoll_ir::{Coded, Element, Packing, Scales, Stored};
use safetensors::Dtype;

use crate::grid::{Float, Grid, Place, widen};
use crate::random::Random;
use crate::vector::finite;
use crate::{Error, Result, Weights};

/// A code for each output and column, or for each output and group.
pub(crate) enum Codes<'a> {
    Bytes(Grid<'a>),
    /// A row has two codes in each byte, the lower first.
    Nibbles(Grid<'a>),
    /// A row has one code of two outputs in each byte, in AWQ's order of outputs.
    Awq(Grid<'a>),
    /// With the first output's number among all experts', and the bits that a code may have.
    Random(Random, usize, u8),
}

impl Codes<'_> {
    fn row(&self, output: usize, length: usize) -> Vec<u8> {
        match self {
            Codes::Bytes(grid) => grid.row(output).to_vec(),
            Codes::Nibbles(grid) => {
                let pairs = grid.row(output).iter().map(|byte| [byte & 15, byte >> 4]);
                pairs.collect::<Vec<_>>().into_flattened()
            }
            Codes::Awq(grid) => {
                let nibble = output / 8 * 8 + output % 2 * 4 + output % 8 / 2;
                grid.row(nibble / 2).iter().map(|byte| byte >> (nibble % 2 * 4) & 15).collect()
            }
            Codes::Random(random, first, mask) => {
                let mut codes = vec![0; length];
                random.fill_bytes(first + output, *mask, &mut codes);
                codes
            }
        }
    }
}

/// All of one expert's outputs.
pub(crate) struct Quantised<'a> {
    pub(crate) element: Element,
    pub(crate) codes: Codes<'a>,
    /// The outputs and the columns that share a scale.
    pub(crate) group: [usize; 2],
    /// Row-major, by group.
    pub(crate) scales: Vec<f32>,
    pub(crate) zeros: Option<Codes<'a>>,
}

impl Quantised<'_> {
    pub(crate) fn row(&self, output: usize, columns: usize) -> Coded {
        let ([rows, group], element) = (self.group, self.element);
        let across = columns.div_ceil(group);
        let scales = self.scales[output / rows * across..][..across].to_vec();
        let zeros = self.zeros.as_ref().map(|zeros| zeros.row(output, across)).unwrap_or_default();
        Coded { element, codes: self.codes.row(output, columns), group, scales, zeros }
    }

    pub(crate) fn release(&self, outputs: std::ops::Range<usize>) {
        if let Codes::Bytes(grid) | Codes::Nibbles(grid) = &self.codes {
            grid.release(outputs);
        }
    }
}

/// The tensor that holds the codes of the matrix `name`.
fn codes_name(name: &str, packing: Packing) -> String {
    match packing {
        Packing::Bytes => name.into(),
        Packing::Words => format!("{name}_packed"),
        Packing::Awq => beside(name, "qweight"),
        Packing::Blocks => format!("{name}_blocks"),
    }
}

/// Another tensor of the same module.
fn beside(name: &str, other: &str) -> String {
    format!("{}.{other}", name.strip_suffix(".weight").unwrap_or(name))
}

impl Weights {
    /// Whether the checkpoint has the matrix `name` in any packing.
    pub(crate) fn has_quantised(&self, name: &str) -> bool {
        let has = |packing| self.tensor(&codes_name(name, packing)).is_ok();
        self.tensor(name).is_ok_and(|tensor| tensor.dtype == Dtype::F8_E4M3)
            || [Packing::Words, Packing::Awq, Packing::Blocks].into_iter().any(has)
    }

    pub(crate) fn quantised(
        &self,
        name: &str,
        Stored { packing, encoding }: Stored,
        place: Place,
        [outputs, columns]: [usize; 2],
    ) -> Result<Quantised<'_>> {
        let held = encoding.scales.ok_or_else(|| Error::Part(name.into()))?;
        let (element, group) = (encoding.element, [held.rows as usize, held.columns as usize]);
        let groups = [outputs.div_ceil(group[0]), columns.div_ceil(group[1])];
        if let Some(seed) = self.seed {
            let codes =
                |name, mask| Codes::Random(Random::new(seed, name), place.expert * outputs, mask);
            // The e4m3 values are of either sign and under 2, so never NaN.
            let (mask, typical) =
                if element.bits() == 8 { (0b1011_1111, 0.625) } else { (15, 5.0) };
            let (scale, name_of_scales) =
                (1.0 / typical / (columns as f32).sqrt(), beside(name, "scales"));
            let range = (scale, scale / 2.0);
            let mut scales = self.flat(&name_of_scales, place, groups[0] * groups[1], range)?;
            scales.iter_mut().for_each(|scale| *scale = held.element.round((*scale).into()) as f32);
            let zeros = held.zeros.then(|| codes(&name_of_scales, mask));
            return Ok(Quantised { element, codes: codes(name, mask), group, scales, zeros });
        }
        if self.tensor(name).is_ok_and(|tensor| Float::of(name, tensor.dtype).is_ok()) {
            return Err(Error::NotQuantised(name.into()));
        }
        let tensors =
            Tensors { weights: self, name, place, shape: [outputs, columns], groups, held };
        let (codes, scales, zeros) = match packing {
            Packing::Bytes => tensors.bytes(),
            Packing::Words => tensors.words(),
            Packing::Awq => tensors.awq(),
            Packing::Blocks => tensors.blocks(),
        }?;
        Ok(Quantised { element, codes, group, scales, zeros })
    }
}

/// Codes, scales and zero points.
type Found<'a> = Result<(Codes<'a>, Vec<f32>, Option<Codes<'a>>)>;

/// What to look for. Only a matrix of bytes lies the way round that its floats would.
struct Tensors<'a, 'n> {
    weights: &'a Weights,
    name: &'n str,
    place: Place,
    shape: [usize; 2],
    groups: [usize; 2],
    held: Scales,
}

impl<'a> Tensors<'a, '_> {
    fn bytes(&self) -> Found<'a> {
        let (name, transposed) = (self.name, self.place.part.transposed);
        let (codes, dtype) = self.weights.grid(name, self.place, self.shape, transposed)?;
        if dtype != Dtype::F8_E4M3 {
            return Err(Error::format(name, dtype, "F8_E4M3"));
        }
        let [inverse, plain] = ["_scale_inv", "_scale"].map(|ending| format!("{name}{ending}"));
        let scales = if self.weights.tensor(&plain).is_ok() { plain } else { inverse };
        Ok((Codes::Bytes(codes), self.scales(&scales, transposed)?, None))
    }

    fn words(&self) -> Found<'a> {
        let (name, [outputs, columns]) = (self.name, self.shape);
        let codes =
            self.exactly(&codes_name(name, Packing::Words), &[outputs, columns / 8], Dtype::I32)?;
        // The unpacked shape says nothing that the packed one does not.
        _ = self.weights.find(&format!("{name}_shape"), &self.place.shape(&[2]));
        Ok((Codes::Nibbles(codes), self.scales(&format!("{name}_scale"), false)?, None))
    }

    fn awq(&self) -> Found<'a> {
        let (name, [outputs, columns]) = (self.name, self.shape);
        let packed = |name: &str, rows| {
            let grid = self.exactly(name, &[rows, outputs.div_ceil(8)], Dtype::I32)?;
            Ok::<_, Error>(Codes::Awq(grid.transposed(1)))
        };
        let codes = packed(&codes_name(name, Packing::Awq), columns)?;
        let zeros = packed(&beside(name, "qzeros"), self.groups[1])?;
        Ok((codes, self.scales(&beside(name, "scales"), true)?, Some(zeros)))
    }

    fn blocks(&self) -> Found<'a> {
        let (name, [outputs, across]) = (self.name, self.groups);
        let codes =
            self.exactly(&codes_name(name, Packing::Blocks), &[outputs, across, 16], Dtype::U8)?;
        let name = format!("{name}_scales");
        let powers = self.exactly(&name, &self.groups, Dtype::U8)?;
        let scales = powers.bytes().iter().map(|&byte| Element::E8m0.number(&[byte]) as f32);
        Ok((Codes::Nibbles(codes), finite(&name, scales.collect())?, None))
    }

    /// The expert's share of a tensor of this shape and type.
    fn exactly(&self, name: &str, shape: &[usize], dtype: Dtype) -> Result<Grid<'a>> {
        let tensor = self.weights.find(name, &self.place.shape(shape))?;
        if tensor.dtype != dtype {
            return Err(Error::format(
                name,
                tensor.dtype,
                if dtype == Dtype::U8 { "U8" } else { "I32" },
            ));
        }
        Ok(self.weights.share(tensor, self.place, shape[0]))
    }

    /// Floats, each of which must be held in memory without loss.
    fn scales(&self, name: &str, transposed: bool) -> Result<Vec<f32>> {
        let count = self.groups[0] * self.groups[1];
        let scales = if self.groups.contains(&1) {
            self.weights.flat(name, self.place, count, Default::default())?
        } else {
            let (grid, dtype) = self.weights.grid(name, self.place, self.groups, transposed)?;
            let mut scales = vec![0.0; count];
            Float::of(name, dtype)?.read(grid.bytes(), &mut scales, widen, |value| value);
            finite(name, scales)?
        };
        let (lost, needed) = match self.held {
            Scales { zeros: true, .. } => (0xf, "has more digits than f16 or bf16"),
            Scales { element: Element::Bf16, .. } => {
                (0xffff, "is not a bf16; write `scales = f32`")
            }
            Scales { .. } => (0, ""),
        };
        match scales.iter().all(|scale| scale.to_bits() & lost == 0) {
            true => Ok(scales),
            false => Err(Error::Scale { name: name.into(), needed }),
        }
    }
}
