//! What host and kernels exchange in a step. Records are `u32` words; `kernels/step.cu` names them.

use serde::{Deserialize, Serialize};

/// A page's generation and the rows written, for one layer.
pub const STAMP_BYTES: u64 = 8;

/// The words of each kind of record.
pub const SPAN_WORDS: usize = 3;
pub const ROW_WORDS: usize = 4;
pub const WORK_WORDS: usize = 6;
pub const PAGE_WORDS: usize = 2;
pub const SAMPLE_WORDS: usize = 12;
pub const ADJUSTMENT_WORDS: usize = 3;
pub const RESULT_WORDS: usize = 42;

/// An absent index or token.
pub const NONE: u32 = u32::MAX;

/// Marks a row's token as the number of a slot.
pub const CARRIED: u32 = 1 << 31;

/// The most pages that one launch scrubs or transfers; the list is a kernel parameter.
pub const PAGES_A_LAUNCH: usize = 256;

/// The most rows of a span in one item of attention's work.
pub const TILE_ROWS: u32 = 32;

/// The segments that hold the first `keys` keys. Attention reduces each from a fresh state. The
/// first 16 have 128 keys; after them, each doubling of the length is cut into 8.
pub fn segments(keys: u32) -> u32 {
    let last = keys - 1;
    let doublings = (last | 1024).ilog2() - 10;
    8 * doublings + (last >> (7 + doublings)) + 1
}

/// Offsets into every device's scratch buffer, in ascending order. Everything before `counts`
/// starts as zeros. A step uploads `bad..` and downloads `results..counts`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Buffers {
    /// Attention's counts of finished segments, which it resets itself.
    pub tickets: u64,
    /// The token that was last chosen for each slot.
    pub slots: u64,
    pub results: u64,
    /// For each span, whether a stamp did not match.
    pub bad: u64,
    /// The step's [`crate::Count`]s, then whether stamps are checked: always, but under fault injection.
    pub counts: u64,
    pub spans: u64,
    pub samples: u64,
    pub rows: u64,
    pub tiles: u64,
    pub splits: u64,
    pub pages: u64,
    pub adjustments: u64,
    pub masks: u64,
    pub end: u64,
}

/// The slots for a batch size.
pub fn slots(batch: u32) -> usize {
    2 * batch as usize
}

/// The most adjustments in a step.
pub fn adjustments(vocab: u32) -> usize {
    2 * vocab as usize
}
