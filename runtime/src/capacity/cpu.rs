//! The CPU backend's sizes in bytes, as release a8805ac had them. `element` is the size of a value.
//!
//! This is a frozen copy, kept so that programs which name it compile. Nothing in Plimsoll uses it,
//! and it does not follow the backend: `plimsoll plan --json` gives a deployment's real sizes.

/// Buffers start on a cache line.
pub const LINE: usize = 64;
/// The outputs in a panel of packed weights, and the inputs that share a quantisation scale.
pub const PANEL: usize = 32;
/// The tokens in a strip of the KV cache. A page is a whole number of strips.
pub const STRIP: usize = 16;
/// The keys that attention reduces from one fresh state.
pub const SEGMENT: usize = 256;
/// The most rows that one thread multiplies by a panel before it moves on.
pub const ROW_BLOCK: usize = 264;
/// The most rows in a register tile.
pub const TILE_ROWS: usize = 6;
/// Steps of at most this many rows spread one row's attention over several threads.
pub const SPLIT_ROWS: usize = 8;
/// The most threads. Each has a lane of scratch, which is planned for all and touched on use.
pub const MAX_THREADS: usize = 256;
/// A page's generation and its count of rows written, for one plane of one layer.
pub const STAMP: usize = 8;

/// How a packed matrix holds its weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// At the precision. The backend may hold bf16 in fewer bytes than are planned, with no loss.
    Plain,
    /// Blocks of 32 × 32 integers, after a bf16 scale for each output.
    Int8,
    /// Blocks of 32 × 32 e4m3 values, after one f32 scale.
    Fp8,
}

impl Format {
    /// One block of 32 inputs by 32 outputs.
    pub const fn block(self, element: usize) -> usize {
        match self {
            Format::Plain => PANEL * PANEL * element,
            Format::Int8 => PANEL * PANEL + PANEL * 2,
            Format::Fp8 => PANEL * PANEL + 4,
        }
    }

    /// One panel: 32 outputs by all `inputs`.
    pub const fn panel(self, inputs: usize, element: usize) -> usize {
        inputs / PANEL * self.block(element)
    }

    /// A matrix, its outputs padded to whole panels.
    pub const fn matrix(self, inputs: usize, outputs: usize, element: usize) -> usize {
        lines(outputs.div_ceil(PANEL) * self.panel(inputs, element))
    }
}

/// `bytes`, rounded up to whole cache lines.
pub const fn lines(bytes: usize) -> usize {
    bytes.next_multiple_of(LINE)
}

/// `count` 32-bit values.
pub const fn floats(count: usize) -> usize {
    lines(count * 4)
}

/// One page of a cache plane whose rows hold `width` values, with its stamp.
pub const fn plane_page(page: usize, width: usize, element: usize) -> usize {
    page * width * element + STAMP
}

/// The cosines and sines of `pairs` frequencies for each row.
pub const fn angles(rows: usize, pairs: usize) -> usize {
    floats(rows * 2 * pairs)
}

/// The logits of `batch` samples.
pub const fn logits(batch: usize, vocab: usize) -> usize {
    batch * floats(vocab.next_multiple_of(PANEL))
}

/// For each of `batch` samples: its adjusted logits, their weights, and its 64-bit candidates.
pub const fn sampling(batch: usize, vocab: usize) -> usize {
    4 * logits(batch, vocab)
}

/// The 32-bit values in one query's softmax state: its sums, then its maximum and its total.
pub const fn state(value_dim: usize) -> usize {
    value_dim + LINE / 4
}

/// The scratch that an op needs while it runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Need {
    /// For each thread.
    pub lane: usize,
    /// For all threads together.
    pub shared: usize,
}

impl Need {
    /// Both at once.
    pub const fn and(self, other: Need) -> Need {
        Need { lane: self.lane + other.lane, shared: self.shared + other.shared }
    }

    /// Either, one after the other.
    pub fn or(self, other: Need) -> Need {
        Need { lane: self.lane.max(other.lane), shared: self.shared.max(other.shared) }
    }

    /// The memory behind it.
    pub const fn bytes(self) -> usize {
        self.lane * MAX_THREADS + self.shared
    }

    /// One row of `width` values in f32, and again at the precision.
    pub const fn row(width: usize) -> Need {
        Need { lane: 2 * floats(width), shared: 0 }
    }

    /// `rows` normalised rows.
    pub const fn normalise(rows: usize, width: usize, element: usize) -> Need {
        Need::row(width).and(Need { lane: 0, shared: rows * width * element })
    }

    /// A block of rows times `outputs` columns at a time, its panels expanded first if need be.
    pub const fn multiply(inputs: usize, outputs: usize, format: Format, element: usize) -> Need {
        let is_ready = matches!(format, Format::Plain) && element == 4;
        let expanded = if is_ready { 0 } else { 2 * Format::Plain.panel(inputs, element) };
        Need::row(outputs).and(Need { lane: floats(ROW_BLOCK * outputs) + expanded, shared: 0 })
    }

    /// A block of rows, copied together.
    pub const fn gather(width: usize, element: usize) -> Need {
        Need { lane: ROW_BLOCK * width * element, shared: 0 }
    }

    /// The choices of `rows` rows, sorted by expert, and each expert's part of them.
    pub const fn group(rows: usize, experts: usize, active: usize) -> Need {
        Need { lane: 0, shared: floats(rows * active) + floats(experts + 1) }
    }

    /// The scores and the ranking of one row's experts.
    pub const fn route(experts: usize) -> Need {
        Need { lane: floats(experts) + floats(2 * experts), shared: 0 }
    }

    /// `queries` queries and their states, one tile's scores, and `keys` keys and values laid out
    /// as strips.
    pub const fn attend(
        queries: usize,
        keys: usize,
        key_dim: usize,
        value_dim: usize,
        element: usize,
    ) -> Need {
        let tile = floats(TILE_ROWS * (2 * SEGMENT + state(value_dim)));
        let strips = keys * (key_dim + value_dim) * element;
        let lane = queries * key_dim * element + floats(queries * state(value_dim)) + tile + strips;
        Need { lane, shared: 0 }
    }

    /// Each segment's state for `heads` heads of the rows of a small step.
    pub const fn partials(context: usize, heads: usize, value_dim: usize) -> Need {
        let states = SPLIT_ROWS * heads * context.div_ceil(SEGMENT);
        Need { lane: 0, shared: floats(states * state(value_dim)) }
    }

    /// One row's index queries, a segment of their products, and its best `2 * top_k` positions
    /// with room for one more segment. It does not grow with the window.
    pub const fn select(heads: usize, head_dim: usize, top_k: usize, element: usize) -> Need {
        let lane = (heads + STRIP) * head_dim * element
            + floats((heads + 1) * SEGMENT)
            + floats(2 * (2 * top_k + SEGMENT));
        Need::row(head_dim).and(Need { lane, shared: 0 })
    }
}
