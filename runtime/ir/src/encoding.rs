//! How numbers are held: each form's one size, and its one plain decoder.

use half::bf16;
use serde::{Deserialize, Serialize};

/// The type of matmuls' inputs, of stores, and of matrices that are not quantised.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Precision {
    Bf16,
    F32,
}

impl Precision {
    /// The word for it in a spec.
    pub fn name(self) -> &'static str {
        match self {
            Precision::Bf16 => "bf16",
            Precision::F32 => "f32",
        }
    }

    pub const fn element(self) -> Element {
        match self {
            Precision::Bf16 => Element::Bf16,
            Precision::F32 => Element::F32,
        }
    }

    /// The bytes of one value.
    #[inline]
    pub const fn bytes(self) -> usize {
        match self {
            Precision::Bf16 => 2,
            Precision::F32 => 4,
        }
    }

    /// The 32-bit words that `values` values fill.
    #[inline]
    pub const fn words(self, values: usize) -> usize {
        values * self.bytes() / 4
    }
}

/// The type of one number in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Element {
    F32,
    Bf16,
    E4m3,
    I8,
    /// The number of an expert or of a position.
    U32,
}

impl Element {
    pub const fn bytes(self) -> u64 {
        match self {
            Element::E4m3 | Element::I8 => 1,
            Element::Bf16 => 2,
            Element::F32 | Element::U32 => 4,
        }
    }

    /// The number that starts `bytes`, which are little-endian.
    #[inline]
    pub fn number(self, bytes: &[u8]) -> f64 {
        let word = || [bytes[0], bytes[1], bytes[2], bytes[3]];
        match self {
            Element::F32 => f32::from_le_bytes(word()).into(),
            Element::Bf16 => f32::from_le_bytes([0, 0, bytes[0], bytes[1]]).into(),
            Element::I8 => bytes[0].cast_signed().into(),
            Element::U32 => u32::from_le_bytes(word()).into(),
            Element::E4m3 => {
                let (exponent, fraction) = (bytes[0] >> 3 & 15, u32::from(bytes[0] & 7));
                let steps = if exponent == 0 { fraction } else { (8 + fraction) << (exponent - 1) };
                f64::from(steps) / if bytes[0] >> 7 == 1 { -512.0 } else { 512.0 }
            }
        }
    }

    pub fn decode(self, bytes: &[u8]) -> Vec<f64> {
        bytes.chunks_exact(self.bytes() as usize).map(|bytes| self.number(bytes)).collect()
    }

    /// The bytes of the nearest numbers that it can hold.
    pub fn encode(self, numbers: &[f64]) -> Vec<u8> {
        let size = self.bytes() as usize;
        numbers.iter().flat_map(|&number| self.nearest(number).into_iter().take(size)).collect()
    }

    /// The nearest number that it can hold.
    #[inline]
    pub fn round(self, number: f64) -> f64 {
        self.number(&self.nearest(number))
    }

    /// Ties go to the even neighbour. Whatever is computed is an f32 before it is anything narrower.
    #[inline]
    fn nearest(self, number: f64) -> [u8; 4] {
        let bits = match self {
            Element::F32 => (number as f32).to_bits(),
            Element::Bf16 => bf16::from_f32(number as f32).to_bits().into(),
            Element::I8 => (number.clamp(-127.0, 127.0).round_ties_even() as i32).cast_unsigned(),
            Element::U32 => number as u32,
            Element::E4m3 => {
                let distance = |byte: u8| (self.number(&[byte]) - number.abs()).abs().to_bits();
                let nearest = (0..0x7f).min_by_key(|&byte| (distance(byte), byte % 2));
                u32::from(nearest.unwrap_or(0)) | u32::from(number.is_sign_negative()) << 7
            }
        };
        bits.to_le_bytes()
    }
}

/// How a matrix or a store is held. A number is its element times its group's scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Encoding {
    pub element: Element,
    pub scales: Option<Scales>,
}

/// One scale for each group of `rows` outputs by `columns` inputs. Groups at an edge are partial.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scales {
    pub rows: u64,
    pub columns: u64,
    pub element: Element,
}

impl Encoding {
    /// As checkpoints hold it. Each weight is scaled and rounded to the precision as it is used.
    pub const FP8: Encoding = Encoding {
        element: Element::E4m3,
        scales: Some(Scales { rows: 128, columns: 128, element: Element::F32 }),
    };

    /// Made at load: a group's scale is its largest magnitude over 127. What such a matrix
    /// multiplies is quantised in the same groups, with f32 scales, and the products are exact.
    pub const INT8: Encoding = Encoding {
        element: Element::I8,
        scales: Some(Scales { rows: 1, columns: 32, element: Element::Bf16 }),
    };

    /// Each number on its own.
    pub const fn plain(element: Element) -> Encoding {
        Encoding { element, scales: None }
    }

    /// The size of a matrix, before any padding of a backend's.
    pub const fn bytes(self, rows: u64, columns: u64) -> u64 {
        let scales = match self.scales {
            Some(group) => {
                rows.div_ceil(group.rows) * columns.div_ceil(group.columns) * group.element.bytes()
            }
            None => 0,
        };
        rows * columns * self.element.bytes() + scales
    }

    /// Row `row` of a matrix, from that row's bytes and all the matrix's scales.
    pub fn decode(self, row: u64, bytes: &[u8], scales: &[f32]) -> Vec<f64> {
        let mut numbers = self.element.decode(bytes);
        if let Some(group) = self.scales {
            let runs = numbers.chunks_mut(group.columns as usize);
            let first = (row / group.rows) as usize * runs.len();
            for (run, &scale) in runs.zip(&scales[first..]) {
                run.iter_mut().for_each(|number| *number *= f64::from(scale));
            }
        }
        numbers
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fp8_numbers_have_their_published_values() {
        let cases =
            [(0x01, 1.0 / 512.0), (0x08, 1.0 / 64.0), (0x38, 1.0), (0xc4, -3.0), (0x7e, 448.0)];
        for (byte, value) in cases {
            assert_eq!(Element::E4m3.number(&[byte]), value);
        }
    }

    #[test]
    fn a_number_is_rounded_to_its_nearest_and_a_tie_to_the_even_one() {
        let cases = [
            (Element::Bf16, [1.0 + 1.0 / 256.0, 1.0 + 3.0 / 256.0], [1.0, 1.0 + 4.0 / 256.0]),
            (Element::E4m3, [-1.0625, 1e3], [-1.0, 448.0]),
            (Element::I8, [-2.5, -128.0], [-2.0, -127.0]),
        ];
        for (element, numbers, wanted) in cases {
            assert_eq!(element.decode(&element.encode(&numbers)), wanted, "{element:?}");
        }
    }

    #[test]
    fn a_partial_group_has_a_scale_of_its_own() {
        assert_eq!(Encoding::FP8.bytes(129, 160), 129 * 160 + 4 * 4);
        let row = Encoding::FP8.decode(128, &[0x38; 160], &[1.0, 2.0, 3.0, 4.0]);
        assert_eq!([row[127], row[128]], [3.0, 4.0]);
    }
}
