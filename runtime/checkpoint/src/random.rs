//! Seeded stand-ins for tensors, for benchmarks and self-tests.

use half::bf16;

/// A tensor whose every element is a function of the seed, the tensor's name and its index.
#[derive(Clone, Copy)]
pub(crate) struct Random {
    key: u64,
}

impl Random {
    pub(crate) fn new(seed: u64, name: &str) -> Self {
        Self { key: name.bytes().fold(mix(seed), |key, byte| mix(key ^ u64::from(byte))) }
    }

    /// Fills a row with values that are uniform in `centre ± spread`, and exact in bf16.
    pub(crate) fn fill<T>(
        self,
        row: usize,
        (centre, spread): (f32, f32),
        out: &mut [T],
        store: impl Fn(bf16) -> T,
    ) {
        let key = self.row_key(row);
        for (column, slot) in out.iter_mut().enumerate() {
            let unit = draw(key, column) as i32 as f32 / 2_147_483_648.0;
            *slot = store(bf16::from_bits(((centre + spread * unit).to_bits() >> 16) as u16));
        }
    }

    /// Fills a row with bytes that have only the bits of `mask`.
    pub(crate) fn fill_bytes(self, row: usize, mask: u8, out: &mut [u8]) {
        let key = self.row_key(row);
        for (column, slot) in out.iter_mut().enumerate() {
            *slot = (draw(key, column) >> 24) as u8 & mask;
        }
    }

    fn row_key(self, row: usize) -> (u32, u32) {
        let key = mix(self.key ^ row as u64);
        (key as u32, (key >> 32) as u32)
    }
}

/// SplitMix64's step.
fn mix(value: u64) -> u64 {
    let mut x = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// A 32-bit hash, so that a row's loop vectorises: an 8B model has that many elements to make.
fn draw((low, high): (u32, u32), column: usize) -> u32 {
    let x = (column as u32).wrapping_add(low).wrapping_mul(0x9e37_79b1);
    let x = (x ^ (x >> 15) ^ high).wrapping_mul(0x85eb_ca6b);
    x ^ (x >> 13)
}
