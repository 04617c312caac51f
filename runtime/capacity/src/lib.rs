//! Plimsoll's capacity arithmetic and its build-time proofs.
//!
//! The checker, the proofs, the allocator, admission and the scheduler all call these functions,
//! so that what a deployment promises and what it holds are never computed apart.

#![no_std]

mod arithmetic;
mod groups;
mod hosting;
mod proof;
mod rules;
mod units;

pub use arithmetic::*;
pub use groups::{Group, Keep, MAX_GROUPS};
pub use hosting::Hosting;
pub use proof::{Agree, Agreement, Capacity, Device, Devices, Fits, Pool, Window};
pub use rules::{Budget, Promise, Violation};
pub use units::{Bytes, Pages, Share, Tokens};

#[cfg(test)]
mod tests;
