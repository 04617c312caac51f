//! AVX-512 with BF16: one register a vector, and a dot product of pairs in one instruction.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{FP8_BITS, Simd, inlined};

pub struct Avx512;

/// Takes 16-bit values alternately from the lower and the upper half of a register.
const INTERLEAVE: [u16; 32] = {
    let mut order = [0; 32];
    let mut index = 0;
    while index < 32 {
        order[index] = (index / 2 + index % 2 * 16) as u16;
        index += 1;
    }
    order
};

impl Simd for Avx512 {
    type V = __m512;

    // A single row waits for memory, which serves one panel at a time faster than two.
    const TILE_WIDTHS: &'static [usize] = &[2, 4, 4, 4, 4, 4];

    inlined! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn load(from: *const f32) -> __m512 { _mm512_loadu_ps(from) }
        fn store(to: *mut f32, value: __m512) { _mm512_storeu_ps(to, value) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn round(value: __m512) -> __m512 { _mm512_roundscale_ps::<_MM_FROUND_NO_EXC>(value) }
        fn scale(value: __m512, power: __m512) -> __m512 { _mm512_scalef_ps(value, power) }
        fn keep(value: __m512, count: usize, rest: __m512) -> __m512 {
            _mm512_mask_mov_ps(rest, ((1u32 << count.min(16)) - 1) as u16, value)
        }
        fn sum(value: __m512) -> f32 { _mm512_reduce_add_ps(value) }
        fn largest(value: __m512) -> f32 { _mm512_reduce_max_ps(value) }
        fn dot_pairs(sum: __m512, a: __m512, b: __m512) -> __m512 {
            _mm512_dpbf16_ps(sum, transmute::<__m512, __m512bh>(b), transmute::<__m512, __m512bh>(a))
        }
        fn narrow(low: __m512, high: __m512) -> __m512 {
            transmute::<__m512bh, __m512>(_mm512_cvtne2ps_pbh(high, low))
        }
        fn pair(even: __m512, odd: __m512) -> __m512 {
            let order = transmute::<[u16; 32], __m512i>(INTERLEAVE);
            let halves = _mm512_castps_si512(Self::narrow(even, odd));
            _mm512_castsi512_ps(_mm512_permutexvar_epi16(order, halves))
        }
        fn look_up(table: *const u8, bytes: __m512, upper: bool) -> __m512 {
            let bytes = _mm512_castps_si512(bytes);
            let bytes = if upper { _mm512_srli_epi16::<4>(bytes) } else { bytes };
            let table = _mm512_broadcast_i32x4(_mm_loadu_si128(table.cast()));
            _mm512_castsi512_ps(_mm512_shuffle_epi8(table, _mm512_and_si512(bytes, _mm512_set1_epi8(15))))
        }
        fn interleave(low: __m512, high: __m512) -> [__m512; 2] {
            let (low, high) = (_mm512_castps_si512(low), _mm512_castps_si512(high));
            let (first, second) = (_mm512_unpacklo_epi8(low, high), _mm512_unpackhi_epi8(low, high));
            [_mm512_castsi512_ps(first), _mm512_castsi512_ps(second)]
        }
        fn from_bf16(from: *const u16) -> __m512 {
            let wide = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(wide))
        }
        fn from_i8(from: *const i8) -> __m512 {
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast())))
        }
        fn from_fp8(from: *const i8) -> __m512 {
            let shifted = _mm512_slli_epi32::<20>(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast())));
            _mm512_castsi512_ps(_mm512_and_si512(shifted, _mm512_set1_epi32(FP8_BITS as i32)))
        }
    }
}
