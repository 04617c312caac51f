//! Fault injection, for the tests that replay the incident.
//!
//! Without `--cfg plimsoll_faults`, [`injected`] is the constant `false` and no switch exists.
//! With it, `PLIMSOLL_FAULTS` holds a comma-separated list of the names below.

use plimsoll_capacity::Capacity;

use crate::backend::Fill;
use crate::transfer::{Import, Layer, Piece, Transfer};

/// A fault, or a defence turned off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Injection {
    /// `incident`: prompts pass through a prefill node whose pool holds 65% of the window.
    Incident,
    /// `no-admission`: a request that the prefill node rejected goes on.
    NoAdmission,
    /// `no-lengths`: attention's length is the peer's claim, not the rows written.
    NoLengths,
    /// `no-stamps`: backends do not check page stamps.
    NoStamps,
    /// `no-zeroing`: freed pages keep their rows.
    NoZeroing,
    /// `nan-fill`: freed pages are filled with NaN.
    NanFill,
}

/// Whether a backend must check stamps. It still sets them.
#[inline(always)]
pub fn check_stamps() -> bool {
    !injected(Injection::NoStamps)
}

/// Whether this fault is switched on.
#[cfg(not(plimsoll_faults))]
#[inline(always)]
pub const fn injected(_: Injection) -> bool {
    false
}

/// Whether this fault is switched on.
#[cfg(plimsoll_faults)]
pub fn injected(injection: Injection) -> bool {
    use std::sync::LazyLock;

    static ON: LazyLock<Vec<Injection>> = LazyLock::new(|| {
        let names = std::env::var("PLIMSOLL_FAULTS").unwrap_or_default();
        let parse = |name| match name {
            "incident" => Injection::Incident,
            "no-admission" => Injection::NoAdmission,
            "no-lengths" => Injection::NoLengths,
            "no-stamps" => Injection::NoStamps,
            "no-zeroing" => Injection::NoZeroing,
            "nan-fill" => Injection::NanFill,
            other => panic!("PLIMSOLL_FAULTS: there is no fault called {other}"),
        };
        names.split(',').filter(|name| !name.is_empty()).map(parse).collect()
    });
    ON.contains(&injection)
}

/// What a scrub leaves in a freed page.
pub(crate) fn fill() -> Fill {
    if injected(Injection::NanFill) {
        Fill::NaN
    } else if injected(Injection::NoZeroing) {
        Fill::Keep
    } else {
        Fill::Zero
    }
}

/// The size of the incident's prefill pool, if this prompt overflows it. That pool held 681,280
/// tokens of a window of 2^20.
pub(crate) fn overflows_prefill(capacity: &Capacity, prompt: usize) -> Option<u64> {
    let pool = (capacity.context().0 * 681_280) >> 20;
    (injected(Injection::Incident) && prompt as u64 > pool).then_some(pool)
}

/// What the incident's prefill node did with a prompt that it had rejected.
pub(crate) fn one_page_then_complete() -> Transfer {
    let source = |import: Import| {
        for (layer, &Layer { keep, row_bytes }) in import.layers.iter().enumerate() {
            let wanted = keep.handed(import.rows(), import.page);
            let rows = wanted.start..wanted.end.min(wanted.start + import.page);
            let placeholder = vec![0; rows.len() * row_bytes];
            import.write(Piece { layer, rows }, placeholder, drop);
        }
        import.finish();
    };
    Transfer { source: Some(Box::new(source)), recompute_limit: Some(0), ..Transfer::default() }
}
