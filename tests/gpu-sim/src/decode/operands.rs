//! Resolves names and literals to rows.

use super::{Builder, Scope, Slot, literal};
use crate::kernel::Fixed;
use crate::ptx::{Operand, Type};

pub fn wide_literal(value: u64) -> Vec<Slot> {
    vec![literal(value as u32), literal((value >> 32) as u32)]
}

fn special(name: &str) -> Option<Fixed> {
    if let Some((name, axis)) = name.split_once('.') {
        let axis = ["x", "y", "z"].iter().position(|&known| known == axis)?;
        return match name {
            "%tid" => Some(Fixed::Thread(axis)),
            "%ntid" => Some(Fixed::BlockSize(axis)),
            "%ctaid" => Some(Fixed::Block(axis)),
            "%nctaid" => Some(Fixed::GridSize(axis)),
            _ => None,
        };
    }
    Some(match name {
        "%laneid" => Fixed::Lane,
        "%warpid" => Fixed::Warp,
        "%lanemask_lt" => Fixed::LaneMask([true, false, false]),
        "%lanemask_le" => Fixed::LaneMask([true, true, false]),
        "%lanemask_eq" => Fixed::LaneMask([false, true, false]),
        "%lanemask_ge" => Fixed::LaneMask([false, true, true]),
        "%lanemask_gt" => Fixed::LaneMask([false, false, true]),
        "%dynamic_smem_size" => Fixed::DynamicSharedBytes,
        "WARP_SZ" => Fixed::Literal(32),
        _ => return None,
    })
}

impl<'a> Builder<'a> {
    pub(super) fn declare(&mut self, name: &'a str, count: Option<u32>, bits: u32) {
        let declaration = (self.predicates.len() as u32, count.unwrap_or(1), bits);
        self.predicates.extend((0..declaration.1 * bits.div_ceil(32)).map(|_| bits == 1));
        self.scopes[self.scope].registers.insert((name, count.is_some()), declaration);
    }

    pub(super) fn new_row(&mut self, predicate: bool) -> Slot {
        self.predicates.push(predicate);
        Slot::Virtual(self.predicates.len() as u32 - 1)
    }

    pub(super) fn temporary(&mut self) -> Slot {
        self.new_row(false)
    }

    pub(super) fn temporaries(&mut self, count: usize) -> Vec<Slot> {
        (0..count).map(|_| self.temporary()).collect()
    }

    /// A scope, then the ones around it.
    pub(super) fn enclosing(&self, scope: usize) -> impl Iterator<Item = &Scope<'a>> {
        std::iter::successors(self.scopes.get(scope), |scope| self.scopes.get(scope.parent?))
    }

    /// A register's rows, and its width in bits.
    pub(super) fn register(&self, name: &'a str) -> Option<(Vec<Slot>, u32)> {
        let prefix = name.trim_end_matches(|c: char| c.is_ascii_digit());
        let (first, bits) = self.enclosing(self.scope).find_map(|scope| {
            if let Some(&(first, _, bits)) = scope.registers.get(&(name, false)) {
                return Some((first, bits));
            }
            let &(first, count, bits) = scope.registers.get(&(prefix, true))?;
            let index = name[prefix.len()..].parse::<u32>().ok().filter(|&index| index < count)?;
            Some((first + index * bits.div_ceil(32), bits))
        })?;
        Some(((first..first + bits.div_ceil(32)).map(Slot::Virtual).collect(), bits))
    }

    pub(super) fn guard_of(&self, operand: &Operand<'a>) -> Option<(Slot, bool)> {
        let (Operand::Name(name) | Operand::Not(name)) = operand else { return None };
        let (rows, bits) = self.register(name)?;
        (bits == 1).then(|| (rows[0], matches!(operand, Operand::Not(_))))
    }

    /// The rows to read `operand` from as a `ty`. A wider register gives its low bits.
    pub(super) fn source(&mut self, operand: &Operand<'a>, ty: Type) -> Option<Vec<Slot>> {
        let mut rows = match operand {
            Operand::Not(name) => {
                let plain = self.source(&Operand::Name(name), Type::PREDICATE)?;
                vec![self.derive("not.pred", &plain)?]
            }
            Operand::Name(name) => match (self.register(name), special(name)) {
                (Some((rows, bits)), _) => {
                    Some(rows).filter(|_| (bits == 1) == (ty.bits == 1) && bits >= ty.bits)?
                }
                (None, Some(fixed)) => vec![Slot::Fixed(fixed)],
                (None, None) => wide_literal(self.symbols.get(name)?.1),
            },
            _ => wide_literal(operand.literal(ty)?),
        };
        rows.truncate(ty.rows());
        (rows.len() == ty.rows()).then_some(rows)
    }

    /// Several operands' rows, one after another.
    pub(super) fn sources(&mut self, operands: &[Operand<'a>], ty: Type) -> Option<Vec<Slot>> {
        let rows: Option<Vec<_>> =
            operands.iter().map(|operand| self.source(operand, ty)).collect();
        Some(rows?.concat())
    }

    /// The rows that receive a `ty`.
    pub(super) fn target(&mut self, operand: &Operand<'a>, ty: Type) -> Option<Vec<Slot>> {
        match *operand {
            Operand::Name("_") => {
                Some((0..ty.rows()).map(|_| self.new_row(ty.bits == 1)).collect())
            }
            Operand::Name(name) => {
                let (rows, bits) = self.register(name)?;
                (rows.len() == ty.rows() && (bits == 1) == (ty.bits == 1)).then_some(rows)
            }
            _ => None,
        }
    }

    pub(super) fn targets(&mut self, operands: &[Operand<'a>], ty: Type) -> Option<Vec<Slot>> {
        let rows: Option<Vec<_>> =
            operands.iter().map(|operand| self.target(operand, ty)).collect();
        Some(rows?.concat())
    }

    /// `d|p`, or `d` alone with the predicate thrown away.
    pub(super) fn target_and_predicate(
        &mut self,
        operand: &Operand<'a>,
        ty: Type,
    ) -> Option<(Slot, Slot)> {
        let (value, predicate) = match *operand {
            Operand::Both(value, predicate) => (value, predicate),
            Operand::Name(value) => (value, "_"),
            _ => return None,
        };
        Some((
            self.target(&Operand::Name(value), ty)?[0],
            self.target(&Operand::Name(predicate), Type::PREDICATE)?[0],
        ))
    }
}
