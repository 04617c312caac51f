//! Compiles per-lane code for each vector width, and picks the widest that the host has.

use std::sync::LazyLock;

use crate::kernel::{Aligned, LANES, Row, Words};
use crate::machine::Core;

/// The host's vector width in bits. Every width gives the same results.
pub static HOST_BITS: LazyLock<u32> = LazyLock::new(|| {
    let limit = std::env::var("GPU_SIM_VECTOR_BITS").ok().and_then(|bits| bits.parse().ok());
    host_bits().min(limit.unwrap_or(u32::MAX))
});

fn host_bits() -> u32 {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::is_x86_feature_detected as has;
        if has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl") {
            return 512;
        } else if has!("avx2") && has!("fma") {
            return 256;
        }
    }
    128
}

/// A pointer to the function as compiled for this host, with the constant `$bits` set to the width.
/// Whatever the body calls must be `#[inline(always)]` to be compiled with it.
macro_rules! vectorised {
    (fn<$bits:ident>($($arg:ident: $ty:ty),*) -> $result:ty { $($body:tt)* }) => {{
        #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl"))]
        fn widest<const $bits: u32>($($arg: $ty),*) -> $result { $($body)* }
        #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,fma"))]
        fn wide<const $bits: u32>($($arg: $ty),*) -> $result { $($body)* }
        fn plain<const $bits: u32>($($arg: $ty),*) -> $result { $($body)* }
        let chosen: unsafe fn($($ty),*) -> $result = match *$crate::ops::lanes::HOST_BITS {
            512.. => widest::<512>,
            256.. => wide::<256>,
            _ => plain::<128>,
        };
        chosen
    }};
}

/// A [`Handler`](super::Handler) compiled for this host.
macro_rules! handler {
    (<$bits:ident> |$core:ident, $inst:ident, $mask:ident| $body:expr) => {
        vectorised!(fn<$bits>(
            $core: &mut $crate::machine::Core<'_>, $inst: &$crate::kernel::Inst, $mask: u32
        ) -> $crate::error::Outcome { $body })
    };
    ($function:expr) => { handler!(<BITS> |core, inst, mask| $function(core, inst, mask)) };
}

/// A handler that applies a closure to every lane.
macro_rules! lanes {
    (|$($arg:ident: $ty:ty),*| -> $result:ty { $($body:tt)* }) => {
        handler!(<BITS> |core, inst, mask| {
            use $crate::ops::lanes::Lane;
            let at = <$result>::ROWS;
            $(let ($arg, at) = (<$ty>::load(core, &inst.rows[at..]), at + <$ty>::ROWS);)*
            let _ = at;
            let out = &mut $crate::kernel::Aligned([[0; $crate::kernel::LANES]; 2]).0;
            for lane in 0..$crate::kernel::LANES {
                $(let $arg = <$ty>::from_words([$arg[0][lane], $arg[1][lane]]);)*
                let value: $result = { $($body)* };
                [out[0][lane], out[1][lane]] = value.words();
            }
            <$result>::store::<BITS>(core, &inst.rows, out, mask);
            Ok(())
        })
    };
}

/// A Rust type that one lane's register can be read as.
pub trait Lane: Sized {
    const ROWS: usize;

    fn from_words(words: [u32; 2]) -> Self;
    fn words(self) -> [u32; 2];

    #[inline(always)]
    fn load(core: &Core<'_>, rows: &[u16]) -> [Words; 2] {
        [*core.row(rows[0]), *core.row(rows[Self::ROWS - 1])]
    }

    #[inline(always)]
    fn store<const BITS: u32>(core: &mut Core<'_>, rows: &[u16], words: &[Words; 2], mask: u32) {
        core.set(rows[0], &words[0], mask);
        if Self::ROWS == 2 {
            core.set(rows[1], &words[1], mask);
        }
    }
}

macro_rules! lane {
    ($($ty:ty, $rows:literal, |$words:pat_param| $from:expr, |$value:ident| $to:expr;)*) => {$(
        impl Lane for $ty {
            const ROWS: usize = $rows;

            #[inline(always)]
            fn from_words($words: [u32; 2]) -> Self {
                $from
            }

            #[inline(always)]
            fn words(self) -> [u32; 2] {
                let $value = self;
                $to
            }
        }
    )*};
}

lane! {
    u16, 1, |[low, _]| low as u16, |value| [value.into(), 0];
    i16, 1, |[low, _]| low as i16, |value| [value as u32, 0];
    u32, 1, |[low, _]| low, |value| [value, 0];
    i32, 1, |[low, _]| low as i32, |value| [value as u32, 0];
    f32, 1, |[low, _]| f32::from_bits(low), |value| [value.to_bits(), 0];
    [u32; 2], 2, |words| words, |value| value;
    u64, 2, |[low, high]| u64::from(high) << 32 | u64::from(low), |v| [v as u32, (v >> 32) as u32];
    i64, 2, |words| u64::from_words(words) as i64, |value| (value as u64).words();
    f64, 2, |words| f64::from_bits(u64::from_words(words)), |value| value.to_bits().words();
}

impl Lane for bool {
    const ROWS: usize = 1;

    #[inline(always)]
    fn from_words([word, _]: [u32; 2]) -> Self {
        word != 0
    }

    #[inline(always)]
    fn words(self) -> [u32; 2] {
        [if self { u32::MAX } else { 0 }, 0]
    }

    #[inline(always)]
    fn load(core: &Core<'_>, rows: &[u16]) -> [Words; 2] {
        [select(core.predicate(rows[0]), &[1; LANES], &[0; LANES]); 2]
    }

    #[inline(always)]
    fn store<const BITS: u32>(core: &mut Core<'_>, rows: &[u16], words: &[Words; 2], mask: u32) {
        core.set_predicate(rows[0], signs::<BITS>(&words[0]), mask);
    }
}

/// `chosen` in the lanes of `mask`, and `other` elsewhere.
#[inline(always)]
pub fn select(mask: u32, chosen: &Words, other: &Words) -> Words {
    static BITS: Row = {
        let (mut bits, mut lane) = ([0; LANES], 0);
        while lane < LANES {
            bits[lane] = 1 << lane;
            lane += 1;
        }
        Aligned(bits)
    };
    // If it sees the constants, the optimiser treats lane 31 apart and the loop vectorises badly.
    let bits = &std::hint::black_box(&BITS).0;
    let mut out = [0; LANES];
    for lane in 0..LANES {
        let keep = if mask & bits[lane] != 0 { u32::MAX } else { 0 };
        out[lane] = chosen[lane] & keep | other[lane] & !keep;
    }
    out
}

/// The mask of the lanes whose top bit is set. `BITS` must come from `vectorised!`.
#[inline(always)]
fn signs<const BITS: u32>(words: &Words) -> u32 {
    let mut mask = 0;
    #[cfg(target_arch = "x86_64")]
    if BITS >= 256 {
        use std::arch::x86_64::{_mm256_loadu_ps, _mm256_movemask_ps};
        for (index, eight) in words.as_chunks::<8>().0.iter().enumerate() {
            // SAFETY: this width is only chosen on a host with AVX2, and `eight` is 32 bytes.
            let signs = unsafe { _mm256_movemask_ps(_mm256_loadu_ps(eight.as_ptr().cast())) };
            mask |= (signs as u32) << (8 * index);
        }
        return mask;
    }
    for (lane, word) in words.iter().enumerate() {
        mask |= word >> 31 << lane;
    }
    mask
}
