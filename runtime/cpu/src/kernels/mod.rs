//! The vector kernels, compiled once for each instruction set and precision.

mod attention;
mod element;
mod matmul;
mod rows;
mod tile;

pub use attention::Segment;
use element::{Bf16, Element, F32};
pub use matmul::{Ahead, Product};
use plimsoll_capacity::cpu::Format;
pub use rows::Pairing;
pub use tile::Sides;

use crate::Error;
use crate::isa::Simd;

/// The variable that forces an instruction set.
const ISA_VARIABLE: &str = "PLIMSOLL_CPU_ISA";

/// The type of activations, of KV, and of matrices that are not quantised.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    Bf16,
    F32,
}

impl Precision {
    /// The bytes of one value.
    pub const fn bytes(self) -> usize {
        match self {
            Precision::Bf16 => 2,
            Precision::F32 => 4,
        }
    }

    /// The words that `values` values fill.
    pub const fn words(self, values: usize) -> usize {
        values * self.bytes() / 4
    }
}

/// One instruction set's kernels at one precision. A table exists only for an instruction set that
/// the processor has, so the kernels that take only slices are safe to call. Each is documented
/// where it is defined.
#[derive(Clone, Copy)]
pub struct Kernels {
    pub isa: &'static str,
    pub precision: Precision,
    pub multiply: unsafe fn(&Product),
    /// Whether plain matrices are better kept as [`crate::compact`] panels.
    pub compacts: bool,
    pub multiply_compact: unsafe fn(&Product),
    pub restore: unsafe fn(*const u8, &mut [u32]),
    pub multiply_int8: unsafe fn(&Product),
    pub expand: fn(Format, &[u8], &mut [u32]),
    pub score: unsafe fn(&[u32], usize, &[*const u32], &mut [f32]),
    pub attend: unsafe fn(&Segment, &mut [f32], &mut [f32]),
    pub merge: fn(&mut [f32], &[f32]),
    pub finish: fn(&[f32], &mut [u32]),
    pub normalise: fn(&mut [f32], &[f32], f32),
    pub narrow: fn(&[f32], &mut [u32]),
    pub rotate: fn(&mut [f32], &[f32], Pairing),
    pub swiglu: unsafe fn(&[f32], *mut u32, usize),
    pub add_scaled: fn(&mut [f32], &[f32], f32),
    pub add_positive: fn(&mut [f32], &[f32], f32),
    pub largest: fn(&[f32]) -> f32,
    pub find: fn(&[f32], f32) -> Option<usize>,
    pub exponentiate: fn(&[f32], f32, f32, &mut [f32]) -> f32,
}

/// A pointer to `$kernel`, compiled with `$features`.
macro_rules! compiled {
    ([$($features:literal)?] $kernel:expr, ($($name:ident: $type:ty),*) $(-> $result:ty)?) => {{
        $(#[target_feature(enable = $features)])?
        unsafe fn compiled($($name: $type),*) $(-> $result)? {
            $kernel($($name),*)
        }
        // SAFETY: a table is built only after its features are detected, and the entries that
        // ask for more than that are declared `unsafe`.
        |$($name),*| unsafe { compiled($($name),*) }
    }};
}

macro_rules! table {
    ($isa:literal, $i:ty, $f:tt, $precision:ident) => {
        Kernels {
            isa: $isa,
            precision: Precision::$precision,
            multiply: compiled!($f matmul::multiply::<$i, $precision>, (job: &Product)),
            compacts: <$i as Simd>::SHUFFLES && Precision::$precision == Precision::Bf16,
            multiply_compact: compiled!($f matmul::multiply_compact::<$i>, (job: &Product)),
            restore: compiled!($f matmul::restore::<$i>, (panel: *const u8, plain: &mut [u32])),
            multiply_int8: compiled!($f matmul::multiply_int8::<$i>, (job: &Product)),
            expand: compiled!($f matmul::expand::<$i, $precision>, (format: Format, from: &[u8], to: &mut [u32])),
            score: compiled!($f attention::score::<$i, $precision>, (queries: &[u32], dim: usize, keys: &[*const u32], out: &mut [f32])),
            attend: compiled!($f attention::attend::<$i, $precision>, (job: &Segment, states: &mut [f32], tile: &mut [f32])),
            merge: compiled!($f attention::merge::<$i>, (state: &mut [f32], next: &[f32])),
            finish: compiled!($f attention::finish::<$i, $precision>, (state: &[f32], out: &mut [u32])),
            normalise: compiled!($f rows::normalise::<$i>, (row: &mut [f32], gain: &[f32], eps: f32)),
            narrow: compiled!($f rows::narrow::<$i, $precision>, (row: &[f32], out: &mut [u32])),
            rotate: compiled!($f rows::rotate::<$i>, (row: &mut [f32], angles: &[f32], pairing: Pairing)),
            swiglu: compiled!($f rows::swiglu::<$i, $precision>, (sums: &[f32], out: *mut u32, stride: usize)),
            add_scaled: compiled!($f rows::add_scaled::<$i>, (sum: &mut [f32], row: &[f32], weight: f32)),
            add_positive: compiled!($f rows::add_positive::<$i>, (sum: &mut [f32], row: &[f32], weight: f32)),
            largest: compiled!($f rows::largest::<$i>, (logits: &[f32]) -> f32),
            find: compiled!($f rows::find::<$i>, (logits: &[f32], floor: f32) -> Option<usize>),
            exponentiate: compiled!($f rows::exponentiate::<$i>, (logits: &[f32], largest: f32, temperature: f32, out: &mut [f32]) -> f32),
        }
    };
}

macro_rules! tables {
    ($precision:expr, $isa:literal, $i:ty, $features:tt) => {
        match $precision {
            Precision::Bf16 => table!($isa, $i, $features, Bf16),
            Precision::F32 => table!($isa, $i, $features, F32),
        }
    };
}

impl Kernels {
    /// The kernels of every instruction set that this processor has, the fastest first.
    pub fn available(precision: Precision) -> Vec<Kernels> {
        let mut found = Vec::new();
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            if has!("avx512f") && has!("avx512bw") && has!("avx512bf16") {
                use crate::isa::avx512::Avx512;
                found.push(tables!(precision, "avx512", Avx512, ["avx512f,avx512bw,avx512bf16"]));
            }
            if has!("avx2") && has!("fma") {
                found.push(tables!(precision, "avx2", crate::isa::avx2::Avx2, ["avx2,fma"]));
            }
        }
        found.push(tables!(precision, "portable", crate::isa::portable::Portable, []));
        found
    }

    /// The fastest kernels, or those that `PLIMSOLL_CPU_ISA` names.
    pub fn choose(precision: Precision) -> Result<Kernels, Error> {
        let available = Kernels::available(precision);
        let Some(wanted) = std::env::var_os(ISA_VARIABLE).filter(|name| !name.is_empty()) else {
            return Ok(available[0]);
        };
        let named = available.iter().find(|kernels| wanted.eq_ignore_ascii_case(kernels.isa));
        named.copied().ok_or_else(|| Error::Isa {
            variable: ISA_VARIABLE,
            wanted: wanted.to_string_lossy().into_owned(),
            available: available.iter().map(|kernels| kernels.isa).collect::<Vec<_>>().join(", "),
        })
    }
}
