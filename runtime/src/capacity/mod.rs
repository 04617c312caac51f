//! The arithmetic that sizes a deployment, and the proofs that it fits.

pub mod cpu;

pub use plimsoll_capacity::{
    Agree, Agreement, Budget, Bytes, CANARY_TOKENS, Capacity, Device, Devices, Fits, MAX_CONTEXT,
    MAX_DEVICES, MAX_PAGES, PADDING_PAGES, Pages, Pool, Promise, Share, Tokens, Violation, Window,
    allocated_pages, fits_window, largest_pool, managed_pages, pages_for, pages_for_windows,
    pages_in, pool_bytes, share_of, tokens_in,
};
