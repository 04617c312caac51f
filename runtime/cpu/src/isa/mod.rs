//! Instruction sets: sixteen f32 lanes, and the few operations that the kernels are written in.

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
pub mod portable;

/// The lanes in a vector.
pub const LANES: usize = 16;

/// One instruction set. A vector may also hold sixteen words of two bf16 values each.
///
/// # Safety
/// Every method needs a processor that has this instruction set. A pointer must be valid for
/// sixteen values, aligned or not.
#[allow(clippy::missing_safety_doc)]
pub trait Simd {
    type V: Copy;

    /// For each number of rows from one, the widest tile that fits the registers, in vectors.
    const TILE_WIDTHS: &'static [usize];

    /// Whether `look_up` and `interleave` are quick enough for compact panels to pay.
    const SHUFFLES: bool = true;

    unsafe fn splat(value: f32) -> Self::V;
    unsafe fn load(from: *const f32) -> Self::V;
    unsafe fn store(to: *mut f32, value: Self::V);
    unsafe fn add(a: Self::V, b: Self::V) -> Self::V;
    unsafe fn sub(a: Self::V, b: Self::V) -> Self::V;
    unsafe fn mul(a: Self::V, b: Self::V) -> Self::V;
    unsafe fn div(a: Self::V, b: Self::V) -> Self::V;
    /// `a * b + c`.
    unsafe fn mul_add(a: Self::V, b: Self::V, c: Self::V) -> Self::V;
    /// `b` if either is NaN.
    unsafe fn max(a: Self::V, b: Self::V) -> Self::V;
    /// To the nearest integer, for magnitudes below 2^22.
    unsafe fn round(value: Self::V) -> Self::V;
    /// `value * 2^power`, for whole powers from -126 to 127.
    unsafe fn scale(value: Self::V, power: Self::V) -> Self::V;
    /// The first `count` lanes of `value`, and the others of `rest`.
    unsafe fn keep(value: Self::V, count: usize, rest: Self::V) -> Self::V;
    /// The sum of the lanes, in a fixed order.
    unsafe fn sum(value: Self::V) -> f32;
    unsafe fn largest(value: Self::V) -> f32;
    /// `sum` plus the dot product of each lane's two bf16 values in `a` and in `b`.
    unsafe fn dot_pairs(sum: Self::V, a: Self::V, b: Self::V) -> Self::V;
    /// Thirty-two bf16 values: those of `low`, then those of `high`. Rounds to nearest even.
    unsafe fn narrow(low: Self::V, high: Self::V) -> Self::V;
    /// As `narrow`, but each lane holds its own `even` and `odd`.
    unsafe fn pair(even: Self::V, odd: Self::V) -> Self::V;
    /// Each byte's lower nibble, or its `upper`, as an index into the sixteen bytes at `table`.
    unsafe fn look_up(table: *const u8, bytes: Self::V, upper: bool) -> Self::V;
    /// Pairs the bytes of `low` and `high`: the first eight of each sixteen, and then the others.
    unsafe fn interleave(low: Self::V, high: Self::V) -> [Self::V; 2];
    unsafe fn from_bf16(from: *const u16) -> Self::V;
    unsafe fn from_i8(from: *const i8) -> Self::V;
    /// e4m3 values times [`FP8_SHIFT`]⁻¹, which is what moving their bits into an f32 gives.
    unsafe fn from_fp8(from: *const i8) -> Self::V;
}

/// 2^120: the difference between the exponent biases of f32 and e4m3.
pub const FP8_SHIFT: f32 = f32::from_bits((127 + 120) << 23);

/// The bits of a sign-extended e4m3 value, shifted left by 20, that belong in an f32.
const FP8_BITS: u32 = 0x87F0_0000;

/// Asks for a cache line. Any address will do: it is never dereferenced.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch cannot fault.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Implements methods of [`Simd`] that are always inlined, so that they are compiled with the
/// calling kernel's target features.
macro_rules! inlined {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {
        $(#[inline(always)] unsafe fn $name($($argument: $type),*) $(-> $result)? $body)*
    };
}
use inlined;
