//! Tensor-core instructions.
//!
//! With `g = lane / 4` and `t = lane % 4`, a lane of `mma.m16n8k16` holds, in pairs of columns:
//! `A[g][2t]`, `A[g+8][2t]`, `A[g][2t+8]`, `A[g+8][2t+8]`; in pairs of rows `B[2t][g]`, `B[2t+8][g]`;
//! and `C[g][2t]`, `C[g][2t+1]`, `C[g+8][2t]`, `C[g+8][2t+1]`.
//!
//! Every element is `C` plus its products in ascending `k`, each step one fused multiply-add in
//! f32, so it depends on its own row of `A` and column of `B` and on nothing else in the tile.

use super::Handler;
use super::access::shared_span;
use super::collective::require_whole_warp;
use super::float::Format;
use crate::error::Outcome;
use crate::kernel::{ALL_LANES, Inst, LANES, Words};
use crate::machine::Core;
use crate::memory::span::Unit;

/// `mma.m16n8k16` with f32 accumulators. Rows: D; A, B, C.
pub fn mma(format: Format) -> Handler {
    if format == Format::F16 {
        return |core, inst, mask| {
            multiply(core, inst, mask, |a, b, c| {
                by_element(a, b, c, |x| Format::F16.decode(x.into()) as f32)
            })
        };
    }
    handler!(<BITS> |core, inst, mask| multiply(core, inst, mask, bf16_product::<BITS>))
}

#[inline(always)]
fn bf16_product<const BITS: u32>(a: [&Words; 4], b: [&Words; 2], c: [&Words; 4]) -> [Words; 4] {
    match BITS {
        // SAFETY: `vectorised!` chooses this width only on a host with AVX-512.
        #[cfg(target_arch = "x86_64")]
        512 => unsafe { x86::mma_512(a, b, c) },
        // SAFETY: `vectorised!` chooses this width only on a host with AVX2 and FMA.
        #[cfg(target_arch = "x86_64")]
        256 => unsafe { x86::mma_256(a, b, c) },
        _ => by_element(a, b, c, |x| f32::from_bits(x << 16)),
    }
}

#[inline(always)]
fn multiply(
    core: &mut Core<'_>,
    inst: &Inst,
    mask: u32,
    product: impl Fn([&Words; 4], [&Words; 2], [&Words; 4]) -> [Words; 4],
) -> Outcome {
    require_whole_warp(mask)?;
    let row = |at: usize| core.row(inst.rows[at]);
    let d = product(
        [row(4), row(5), row(6), row(7)],
        [row(8), row(9)],
        [row(10), row(11), row(12), row(13)],
    );
    for (&row, words) in inst.rows.iter().zip(&d) {
        core.set(row, words, ALL_LANES);
    }
    Ok(())
}

/// `widen` reads the low half of a word.
fn by_element(
    a: [&Words; 4],
    b: [&Words; 2],
    c: [&Words; 4],
    widen: impl Fn(u32) -> f32,
) -> [Words; 4] {
    let along_k = |low: &Words, high: &Words, group: usize| -> [f32; 16] {
        std::array::from_fn(|k| widen([low, high][k / 8][group * 4 + k % 8 / 2] >> (k % 2 * 16)))
    };
    let rows: [_; 16] = std::array::from_fn(|m| along_k(a[m / 8], a[m / 8 + 2], m % 8));
    let columns: [_; 8] = std::array::from_fn(|n| along_k(b[0], b[1], n));
    std::array::from_fn(|register| {
        std::array::from_fn(|lane| {
            let terms =
                rows[lane / 4 + register / 2 * 8].iter().zip(columns[lane % 4 * 2 + register % 2]);
            terms.fold(f32::from_bits(c[register][lane]), |sum, (a, b)| a.mul_add(b, sum)).to_bits()
        })
    })
}

/// `ldmatrix`: lanes `8m..8m+8` give the addresses of matrix `m`'s rows. Rows: the matrices; the address.
pub fn load_matrices(count: usize, transposed: bool) -> Option<Handler> {
    Some(match (count, transposed) {
        (1, false) => handler!(load::<1, false, BITS>),
        (2, false) => handler!(load::<2, false, BITS>),
        (4, false) => handler!(load::<4, false, BITS>),
        (1, true) => handler!(load::<1, true, BITS>),
        (2, true) => handler!(load::<2, true, BITS>),
        (4, true) => handler!(load::<4, true, BITS>),
        _ => return None,
    })
}

#[inline(always)]
fn load<const COUNT: usize, const TRANSPOSED: bool, const BITS: u32>(
    core: &mut Core<'_>,
    inst: &Inst,
    mask: u32,
) -> Outcome {
    require_whole_warp(mask)?;
    let span = shared_span(core, inst.rows[COUNT], inst.imm, ALL_LANES >> (LANES - 8 * COUNT));
    let mut rows = <[u32; 4]>::ZEROS;
    core.shared.load(&span, &mut rows)?;
    for (&row, matrix) in
        inst.rows.iter().zip(&rows.0.as_flattened().as_chunks::<LANES>().0[..COUNT])
    {
        core.set(row, &if TRANSPOSED { transpose::<BITS>(matrix) } else { *matrix }, ALL_LANES);
    }
    Ok(())
}

/// `movmatrix`
pub fn move_matrix() -> Handler {
    handler!(<BITS> |core, inst, mask| {
        require_whole_warp(mask)?;
        core.set(inst.rows[0], &transpose::<BITS>(core.row(inst.rows[1])), mask);
        Ok(())
    })
}

/// Transposes an 8 by 8 matrix of 16-bit elements.
#[inline(always)]
fn transpose<const BITS: u32>(matrix: &Words) -> Words {
    #[cfg(target_arch = "x86_64")]
    if BITS == 512 {
        // SAFETY: `vectorised!` chooses this width only on a host with AVX-512.
        return unsafe { x86::transpose_512(matrix) };
    }
    let mut out = [0; LANES];
    for (lane, out) in out.iter_mut().enumerate() {
        let (word, shift) = (lane % 4 * 8 + lane / 8, lane / 4 % 2 * 16);
        *out = matrix[word] >> shift & 0xffff | matrix[word + 4] >> shift << 16;
    }
    out
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use crate::kernel::Words;

    #[inline(always)]
    fn halves(words: &Words) -> [__m512i; 2] {
        // SAFETY: both are 128 bytes, valid in any bit pattern.
        unsafe { transmute(*words) }
    }

    #[target_feature(enable = "avx512f")]
    #[inline]
    pub fn mma_512(a: [&Words; 4], b: [&Words; 2], c: [&Words; 4]) -> [Words; 4] {
        // SAFETY: both are 512 bytes, valid in any bit pattern.
        let mut d: [[__m512; 2]; 4] = unsafe { transmute([*c[0], *c[1], *c[2], *c[3]]) };
        let widen = |pair| {
            let high = _mm512_and_si512(pair, _mm512_set1_epi32(!0xffff));
            [_mm512_castsi512_ps(_mm512_slli_epi32::<16>(pair)), _mm512_castsi512_ps(high)]
        };
        // Lane 4g+t finds its pair `j` of k in lane 4g+j of A, and in lanes 8t+j and 8t+4+j of B.
        let group = _mm512_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12);
        let column = _mm512_setr4_epi32(0, 8, 16, 24);
        for k_half in 0..2 {
            let [b_low, b_high] = halves(b[k_half]);
            for j in 0..4 {
                let plus = |index, offset| _mm512_add_epi32(index, _mm512_set1_epi32(offset));
                let even = widen(_mm512_permutex2var_epi32(b_low, plus(column, j), b_high));
                let odd = widen(_mm512_permutex2var_epi32(b_low, plus(column, j + 4), b_high));
                for (m_half, d) in d.as_chunks_mut::<2>().0.iter_mut().enumerate() {
                    for (part, pairs) in halves(a[2 * k_half + m_half]).into_iter().enumerate() {
                        let row = widen(_mm512_permutexvar_epi32(plus(group, j), pairs));
                        for k in 0..2 {
                            d[0][part] = _mm512_fmadd_ps(row[k], even[k], d[0][part]);
                            d[1][part] = _mm512_fmadd_ps(row[k], odd[k], d[1][part]);
                        }
                    }
                }
            }
        }
        // SAFETY: as above.
        unsafe { transmute(d) }
    }

    #[target_feature(enable = "avx2,fma")]
    #[inline]
    pub fn mma_256(a: [&Words; 4], b: [&Words; 2], c: [&Words; 4]) -> [Words; 4] {
        // SAFETY: both are 512 bytes, valid in any bit pattern.
        let mut d: [[__m256; 4]; 4] = unsafe { transmute([*c[0], *c[1], *c[2], *c[3]]) };
        let widen = |pair| {
            let high = _mm256_and_si256(pair, _mm256_set1_epi32(!0xffff));
            [_mm256_castsi256_ps(_mm256_slli_epi32::<16>(pair)), _mm256_castsi256_ps(high)]
        };
        for k_half in 0..2 {
            for j in 0..4 {
                let column = |first: usize| {
                    let at = |t: usize| b[k_half][8 * t + first] as i32;
                    widen(_mm256_broadcastsi128_si256(_mm_setr_epi32(at(0), at(1), at(2), at(3))))
                };
                let (even, odd) = (column(j), column(j + 4));
                let group = _mm256_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4);
                let index = _mm256_add_epi32(group, _mm256_set1_epi32(j as i32));
                for (m_half, d) in d.as_chunks_mut::<2>().0.iter_mut().enumerate() {
                    // SAFETY: both are 128 bytes, valid in any bit pattern.
                    let quarters: [__m256i; 4] = unsafe { transmute(*a[2 * k_half + m_half]) };
                    for (part, pairs) in quarters.into_iter().enumerate() {
                        let row = widen(_mm256_permutevar8x32_epi32(pairs, index));
                        for k in 0..2 {
                            d[0][part] = _mm256_fmadd_ps(row[k], even[k], d[0][part]);
                            d[1][part] = _mm256_fmadd_ps(row[k], odd[k], d[1][part]);
                        }
                    }
                }
            }
        }
        // SAFETY: as above.
        unsafe { transmute(d) }
    }

    #[target_feature(enable = "avx512f,avx512bw")]
    #[inline]
    pub fn transpose_512(matrix: &Words) -> Words {
        const SOURCES: [__m512i; 2] = {
            let (mut sources, mut at) = ([0u16; 64], 0);
            while at < 64 {
                sources[at] = (at % 8 * 8 + at / 8) as u16;
                at += 1;
            }
            // SAFETY: both are 128 bytes, valid in any bit pattern.
            unsafe { transmute(sources) }
        };
        let [low, high] = halves(matrix);
        let pick = |sources| _mm512_permutex2var_epi16(low, sources, high);
        // SAFETY: as above.
        unsafe { transmute([pick(SOURCES[0]), pick(SOURCES[1])]) }
    }
}
