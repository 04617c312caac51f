//! The cards that a spec can name.

use plimsoll_capacity::Bytes;

/// An NVIDIA card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Card {
    pub name: &'static str,
    /// The compute capability: 90 for sm_90.
    pub arch: u32,
    /// The total from [`MEMORY_SOURCE`]. The driver's own share comes out of a worker's reserve.
    pub memory: Bytes,
    /// The memory's published peak, in bytes a second. Where a card has several forms, the fastest's.
    pub bandwidth: u64,
}

/// Where the catalogue's figures come from. They are below the sizes that the cards are sold as.
pub const MEMORY_SOURCE: &str = "the total that nvidia-smi shows";

/// About what a driver and one context take of a card, by public logs from H100s and H200s.
pub(crate) const DRIVER_BYTES: Bytes = Bytes(1 << 30);

const fn card(name: &'static str, arch: u32, mebibytes: u64, gigabytes_a_second: u64) -> Card {
    Card {
        name,
        arch,
        memory: Bytes(mebibytes << 20),
        bandwidth: gigabytes_a_second * 1_000_000_000,
    }
}

/// In order of memory.
pub const CATALOGUE: &[Card] = &[
    card("a10", 86, 23_028, 600),
    card("l4", 89, 23_034, 300),
    card("a100_40gb", 80, 40_960, 1_555),
    card("l40s", 89, 46_068, 864),
    card("h100", 90, 81_559, 3_350),
    card("a100_80gb", 80, 81_920, 2_039),
    card("h100_nvl", 90, 95_830, 3_938),
    card("h200", 90, 143_771, 4_800),
];

/// What `cuda(arch = …)` accepts.
pub(crate) const ARCHITECTURES: &[(&str, u32)] = &[
    ("sm_80", 80),
    ("sm_86", 86),
    ("sm_87", 87),
    ("sm_89", 89),
    ("sm_90", 90),
    ("sm_100", 100),
    ("sm_103", 103),
    ("sm_110", 110),
    ("sm_120", 120),
    ("sm_121", 121),
];

impl Card {
    /// The catalogue's card of this name, in any case.
    pub fn named(name: &str) -> Option<Card> {
        CATALOGUE.iter().copied().find(|card| card.name.eq_ignore_ascii_case(name))
    }
}
