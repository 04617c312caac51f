//! An opcode's modifiers, consumed one by one so that any left over can be refused.

use crate::ops::float::Format;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Predicate,
    /// `.u32`, and the untyped `.b32`.
    Unsigned,
    Signed,
    /// One value, or two side by side where the type is twice the format's width.
    Float(Format),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Type {
    pub kind: Kind,
    pub bits: u32,
}

impl Type {
    pub const PREDICATE: Self = Self { kind: Kind::Predicate, bits: 1 };
    pub const U32: Self = Self { kind: Kind::Unsigned, bits: 32 };
    pub const U64: Self = Self { kind: Kind::Unsigned, bits: 64 };

    pub fn parse(name: &str) -> Option<Self> {
        let (kind, bits) = match name {
            "pred" => return Some(Self::PREDICATE),
            "f64" => (Kind::Float(Format::F64), 64),
            "f32" => (Kind::Float(Format::F32), 32),
            "f16" => (Kind::Float(Format::F16), 16),
            "f16x2" => (Kind::Float(Format::F16), 32),
            "bf16" => (Kind::Float(Format::BF16), 16),
            "bf16x2" => (Kind::Float(Format::BF16), 32),
            "e4m3x2" => (Kind::Float(Format::E4M3), 16),
            "e5m2x2" => (Kind::Float(Format::E5M2), 16),
            _ => match name.split_at_checked(1)? {
                ("b" | "u", bits @ ("8" | "16" | "32" | "64")) => {
                    (Kind::Unsigned, bits.parse().ok()?)
                }
                ("s", bits @ ("8" | "16" | "32" | "64")) => (Kind::Signed, bits.parse().ok()?),
                _ => return None,
            },
        };
        Some(Self { kind, bits })
    }

    /// The 32-bit rows that a value of this type occupies.
    pub fn rows(self) -> usize {
        self.bits.div_ceil(32) as usize
    }

    /// The number that the low bits of `raw` stand for.
    pub fn integer(self, raw: u64) -> i128 {
        let unused = 64 - self.bits;
        match self.kind {
            Kind::Signed => i128::from((raw << unused) as i64 >> unused),
            _ => i128::from(raw << unused >> unused),
        }
    }

    /// The least and the greatest integer of this type.
    pub fn range(self) -> (i128, i128) {
        match self.kind {
            Kind::Signed => (-(1 << (self.bits - 1)), (1 << (self.bits - 1)) - 1),
            _ => (0, (1 << self.bits) - 1),
        }
    }
}

#[derive(Clone)]
pub struct Opcode<'a> {
    pub name: &'a str,
    modifiers: Vec<&'a str>,
}

impl<'a> Opcode<'a> {
    pub fn new(text: &'a str) -> Self {
        let mut parts = text.split('.');
        Self { name: parts.next().unwrap_or(text), modifiers: parts.collect() }
    }

    /// Consumes the first modifier that `read` accepts.
    pub fn take_with<T>(&mut self, read: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let (at, value) =
            self.modifiers.iter().enumerate().find_map(|(at, m)| Some((at, read(m)?)))?;
        self.modifiers.remove(at);
        Some(value)
    }

    pub fn take_any(&mut self, choices: &[&str]) -> Option<&'a str> {
        self.take_with(|modifier| choices.contains(&modifier).then_some(modifier))
    }

    pub fn take(&mut self, modifier: &str) -> bool {
        self.take_any(&[modifier]).is_some()
    }

    pub fn take_type(&mut self) -> Option<Type> {
        self.take_with(Type::parse)
    }

    /// Consumes modifiers that change nothing when one warp runs at a time.
    pub fn ignore(&mut self, ignored: impl Fn(&str) -> bool) {
        self.modifiers.retain(|modifier| !ignored(modifier));
    }

    pub fn is_consumed(&self) -> bool {
        self.modifiers.is_empty()
    }
}
