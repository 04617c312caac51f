//! `cvt`, one lane at a time.

use super::Scalar;
use super::float::{Format, Rounding, saturate, settle};
use crate::ptx::{Kind, Opcode, Type};

pub fn convert(op: &mut Opcode<'_>, to: Type) -> Option<Scalar> {
    let from = op.take_type()?;
    let (ftz, sat) = (op.take("ftz"), op.take("sat"));
    let integral = op.take_with(|name| Rounding::parse(name.strip_suffix('i')?));
    let read = move |format: Format, raw| {
        let value = format.decode(format.flush(raw, ftz && format == Format::F32));
        integral.map_or(value, |rounding| rounding.to_integer(value))
    };
    let Kind::Float(target) = to.kind else {
        let (least, most) = to.range();
        return Some(Scalar::new(to, &[from], move |[a, ..]| match from.kind {
            Kind::Float(source) => match read(source, a) {
                value if value.is_nan() && (to.bits == 64 || from.bits == 64) => 1 << (to.bits - 1),
                value => (value as i128).clamp(least, most) as u64,
            },
            _ if sat => from.integer(a).clamp(least, most) as u64,
            _ => to.integer(from.integer(a) as u64) as u64,
        }));
    };

    let rounding = op.take_with(Rounding::parse).unwrap_or(Rounding::Nearest);
    let (finite, relu) = (op.take("satfinite"), op.take("relu"));
    let write = move |value: f64| {
        let value = match value {
            _ if sat => saturate(value),
            _ if relu && value < 0.0 => 0.0,
            _ if finite => value.clamp(-target.greatest(), target.greatest()),
            _ => value,
        };
        target.flush(target.encode(value, rounding), ftz && target == Format::F32)
    };
    Some(match from.kind {
        Kind::Float(source) if to.bits == target.bits() => {
            Scalar::new(to, &[from], move |[a, ..]| write(read(source, a)))
        }
        // Two sources are packed with the first in the upper half.
        Kind::Float(source) if from.bits == source.bits() => {
            Scalar::new(to, &[from; 2], move |[a, b, ..]| {
                write(read(source, a)) << target.bits() | write(read(source, b))
            })
        }
        Kind::Float(source) => Scalar::new(to, &[from], move |[a, ..]| {
            write(read(source, a >> source.bits())) << target.bits() | write(read(source, a))
        }),
        _ => Scalar::new(to, &[from], move |[a, ..]| {
            let exact = from.integer(a);
            let nearest = exact as f64;
            write(settle(nearest, (exact - nearest as i128) as f64, target, rounding))
        }),
    })
}
