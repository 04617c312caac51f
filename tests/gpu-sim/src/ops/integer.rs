//! Integer, bit and predicate operations, one lane at a time.

use std::cmp::Ordering;

use super::Scalar;
use crate::ptx::{Kind, Opcode, Type};

/// An operation on the operands' values as wide integers. The result wraps to its type.
fn exact(
    result: Type,
    sources: &[Type],
    eval: impl Fn([i128; 4]) -> i128 + Send + Sync + 'static,
) -> Option<Scalar> {
    let types: [Type; 4] = std::array::from_fn(|at| *sources.get(at).unwrap_or(&Type::U64));
    Some(Scalar::new(result, sources, move |raw| {
        eval(std::array::from_fn(|at| types[at].integer(raw[at]))) as u64
    }))
}

pub fn operation(op: &mut Opcode<'_>, ty: Type) -> Option<Scalar> {
    let binary = |eval: fn(i128, i128) -> i128| exact(ty, &[ty, ty], move |[a, b, ..]| eval(a, b));
    let unary = |eval: fn(i128) -> i128| exact(ty, &[ty], move |[a, ..]| eval(a));
    let name = op.name;
    match name {
        "add" | "sub" if op.take("sat") => {
            let (sign, (least, most)) = (if op.name == "add" { 1 } else { -1 }, ty.range());
            exact(ty, &[ty, ty], move |[a, b, ..]| (a + sign * b).clamp(least, most))
        }
        "add" => binary(|a, b| a + b),
        "sub" => binary(|a, b| a - b),
        // The hardware's result for a zero divisor is unspecified, and it does not trap.
        "div" => binary(|a, b| a.checked_div(b).unwrap_or(-1)),
        "rem" => binary(|a, b| a.checked_rem(b).unwrap_or(-1)),
        "min" => binary(i128::min),
        "max" => binary(i128::max),
        "and" => binary(|a, b| a & b),
        "or" => binary(|a, b| a | b),
        "xor" => binary(|a, b| a ^ b),
        "not" => unary(|a| !a),
        "cnot" => unary(|a| (a == 0).into()),
        "neg" => unary(|a| -a),
        "abs" => unary(i128::abs),
        "sad" => exact(ty, &[ty; 3], |[a, b, c, _]| (a - b).abs() + c),
        "mul" | "mad" | "mul24" | "mad24" => multiply(op, ty),
        "dp4a" => {
            let bytes = [ty, op.take_type()?].map(|ty| Type { bits: 8, ..ty });
            exact(ty, &[ty; 3], move |[a, b, c, _]| {
                let byte =
                    |which: usize, word: i128, at| bytes[which].integer(word as u64 >> (8 * at));
                c + (0..4).map(|at| byte(0, a, at) * byte(1, b, at)).sum::<i128>()
            })
        }
        "setp" => {
            let holds = op.take_with(comparison)?;
            exact(Type::PREDICATE, &[ty, ty], move |[a, b, ..]| holds(a.cmp(&b)).into())
        }
        _ => bit_operation(op, ty),
    }
}

pub type Comparison = fn(Ordering) -> bool;

pub fn comparison(name: &str) -> Option<Comparison> {
    Some(match name {
        "eq" => Ordering::is_eq,
        "ne" => Ordering::is_ne,
        "lt" | "lo" => Ordering::is_lt,
        "le" | "ls" => Ordering::is_le,
        "gt" | "hi" => Ordering::is_gt,
        "ge" | "hs" => Ordering::is_ge,
        _ => return None,
    })
}

fn multiply(op: &mut Opcode<'_>, ty: Type) -> Option<Scalar> {
    let narrow = op.name.ends_with("24");
    let (result, shift) = match op.take_any(&["lo", "hi", "wide"])? {
        "lo" => (ty, 0),
        "hi" => (ty, if narrow { 16 } else { ty.bits }),
        _ => (Type { bits: ty.bits * 2, ..ty }, 0),
    };
    let factor = Type { bits: if narrow { 24 } else { ty.bits }, ..ty };
    let sources = &[factor, factor, result][..if op.name.starts_with("mad") { 3 } else { 2 }];
    exact(result, sources, move |[a, b, c, _]| (a.wrapping_mul(b) >> shift).wrapping_add(c))
}

fn bit_operation(op: &mut Opcode<'_>, ty: Type) -> Option<Scalar> {
    const U32: Type = Type::U32;
    let bits = i128::from(ty.bits);
    match op.name {
        "shl" => exact(ty, &[ty, U32], |[a, by, ..]| a << by.min(64)),
        "shr" => exact(ty, &[ty, U32], |[a, by, ..]| a >> by.min(64)),
        "shf" => {
            let left = op.take_any(&["l", "r"])? == "l";
            let clamp = op.take_any(&["clamp", "wrap"])? == "clamp";
            exact(ty, &[U32; 3], move |[low, high, by, _]| {
                let by = if clamp { by.min(32) } else { by & 31 };
                (high << 32 | low) >> if left { 32 - by } else { by }
            })
        }
        "popc" => exact(U32, &[ty], |[a, ..]| a.count_ones().into()),
        "clz" => exact(U32, &[ty], move |[a, ..]| i128::from(a.leading_zeros()) - (128 - bits)),
        "brev" => {
            exact(ty, &[ty], move |[a, ..]| ((a as u64).reverse_bits() >> (64 - bits)).into())
        }
        "bfind" => {
            let as_shift = op.take("shiftamt");
            exact(U32, &[ty], move |[a, ..]| match a.max(!a).checked_ilog2().map(i128::from) {
                Some(top) if as_shift => bits - 1 - top,
                top => top.unwrap_or(-1),
            })
        }
        "bfe" => exact(ty, &[ty, U32, U32], move |[a, start, length, _]| {
            let field = Type { bits: (length & 0xff).min(64) as u32, ..ty };
            if field.bits == 0 { 0 } else { field.integer((a >> (start & 0xff).min(64)) as u64) }
        }),
        "bfi" => exact(ty, &[ty, ty, U32, U32], |[field, into, start, length]| {
            let start = (start & 0xff).min(64);
            let place = ((1 << (length & 0xff).min(64)) - 1) << start;
            into & !place | field << start & place
        }),
        "prmt" => exact(ty, &[U32; 3], |[a, b, selector, _]| {
            permute_bytes(a as u32, b as u32, selector as u32).into()
        }),
        "lop3" => exact(ty, &[U32; 4], |[a, b, c, table]| {
            look_up(a as u32, b as u32, c as u32, table as u32).into()
        }),
        _ => None,
    }
}

/// `prmt`: each nibble of `selector` picks a byte of `b:a`; its top bit asks for the byte's sign.
#[inline(always)]
pub fn permute_bytes(a: u32, b: u32, selector: u32) -> u32 {
    let mut out = 0;
    for at in 0..4 {
        let nibble = selector >> (4 * at);
        let byte = (if nibble & 4 == 0 { a } else { b }) >> (8 * (nibble & 3)) & 0xff;
        out |= (if nibble & 8 == 0 { byte } else { (byte >> 7) * 0xff }) << (8 * at);
    }
    out
}

/// `lop3`: any function of three bits, given by its truth table.
#[inline(always)]
pub fn look_up(a: u32, b: u32, c: u32, table: u32) -> u32 {
    let mut out = 0;
    for entry in 0..8 {
        let side = |word: u32, bit: u32| if entry & bit == 0 { !word } else { word };
        out |= side(a, 4) & side(b, 2) & side(c, 1) & (table >> entry & 1).wrapping_neg();
    }
    out
}

/// `add.cc`, `addc`, `sub.cc`, `subc`, `mad.cc` and `madc`: the result, or else the carry out. The
/// carry in is the last source.
pub fn with_carry(op: &mut Opcode<'_>, carry_out: bool) -> Option<Scalar> {
    let ty = op.take_type()?;
    let word = Type { kind: Kind::Unsigned, ..ty };
    let (result, shift) = if carry_out { (Type::PREDICATE, ty.bits) } else { (word, 0) };
    match op.name.trim_end_matches('c') {
        "add" => {
            exact(result, &[word, word, Type::PREDICATE], move |[a, b, c, _]| (a + b + c) >> shift)
        }
        "sub" => {
            exact(result, &[word, word, Type::PREDICATE], move |[a, b, c, _]| (a - b - c) >> shift)
        }
        "mad" => {
            let half = if op.take_any(&["lo", "hi"])? == "hi" { ty.bits } else { 0 };
            exact(result, &[ty, ty, word, Type::PREDICATE], move |[a, b, c, carry]| {
                (word.integer((a.wrapping_mul(b) >> half) as u64) + c + carry) >> shift
            })
        }
        _ => None,
    }
}

/// What an atomic or a warp reduction makes of the old value and its operands.
pub fn reduction(op: &mut Opcode<'_>, ty: Type) -> Option<Scalar> {
    let names = ["add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec"];
    match op.take_any(&names)? {
        // A floating-point atomic sums in the order of arrival, which the simulator cannot vouch for.
        _ if matches!(ty.kind, Kind::Float(_)) => None,
        "exch" => exact(ty, &[ty; 2], |[_, new, ..]| new),
        "cas" => {
            exact(ty, &[ty; 3], |[old, expected, new, _]| if old == expected { new } else { old })
        }
        "inc" => exact(ty, &[ty; 2], |[old, top, ..]| if old >= top { 0 } else { old + 1 }),
        "dec" => {
            exact(ty, &[ty; 2], |[old, top, ..]| if old == 0 || old > top { top } else { old - 1 })
        }
        name => operation(&mut Opcode::new(name), ty),
    }
}
