//! The calls that a layer is composed from.
//!
//! The limits are far above any published model, and keep every product of dimensions in 64 bits.

mod attention;
mod ffn;
mod rope;

use std::ops::RangeInclusive;

pub(super) use self::attention::{attention, keys};
pub(super) use self::ffn::ffn;
use super::fields::Fields;
use super::value::Field;
use crate::diagnostic::{Diagnostic, Kind};

pub(super) const EPSILON: RangeInclusive<f64> = 1e-30..=1.0;

pub(super) fn positive(field: Field) -> Option<f64> {
    field.real(1e-6..=1e6)
}

/// Fails at `key` of the call in `field`, unless the arguments go together.
fn agree(
    (field, call): (Field, &Fields),
    key: &str,
    holds: bool,
    otherwise: impl Into<String>,
) -> Option<()> {
    field.report.ensure(holds, || Diagnostic::new(Kind::Conflict, call.place(key), otherwise))
}
