//! What must be known of a regular expression before llguidance sees it.
//!
//! One cost comes before it counts anything: a class that ignores case is folded character by
//! character, which takes 15 ms for `\p{Any}`.

use std::convert::Infallible;

use llguidance::regex_to_lark;
use regex_syntax::ast::parse::Parser;
use regex_syntax::ast::{Ast, ClassSetItem, Flag, Flags, Visitor, visit};
use regex_syntax::hir::Look;
use regex_syntax::hir::literal::Extractor;

/// All of Unicode.
pub(super) const WIDEST: u64 = char::MAX as u64 + 1;

/// No fewer than the characters that parsing the pattern folds. One that does not parse folds none.
pub(super) fn folded(pattern: &str) -> u64 {
    let Ok(ast) = Parser::new().parse(pattern) else { return 0 };
    let Ok(folded) = visit(&ast, Count::default());
    folded
}

/// Every text in which the pattern is found, if those are few.
pub(super) fn matches(pattern: &str) -> Option<Vec<String>> {
    let hir = regex_syntax::parse(&regex_to_lark(pattern, "dw")).ok()?;
    let (before, after) = (hir.properties().look_set_prefix(), hir.properties().look_set_suffix());
    let texts = Extractor::new().limit_class(500).limit_total(500).extract(&hir);
    let is_whole = before.contains(Look::Start) && after.contains(Look::End) && texts.is_exact();
    let texts = texts.literals().filter(|_| is_whole)?.iter();
    texts.map(|text| String::from_utf8(text.as_bytes().into()).ok()).collect()
}

#[derive(Default)]
struct Count {
    /// Once set it stays so, which can only count too much.
    ignores_case: bool,
    characters: u64,
}

impl Count {
    fn note(&mut self, flags: Option<&Flags>) {
        let state = flags.and_then(|flags| flags.flag_state(Flag::CaseInsensitive));
        self.ignores_case |= state == Some(true);
    }

    fn add(&mut self, characters: u64) {
        self.characters += if self.ignores_case { characters } else { 0 };
    }
}

impl Visitor for Count {
    type Output = u64;
    type Err = Infallible;

    fn finish(self) -> Result<u64, Infallible> {
        Ok(self.characters)
    }

    fn visit_pre(&mut self, ast: &Ast) -> Result<(), Infallible> {
        match ast {
            Ast::Flags(set) => self.note(Some(&set.flags)),
            Ast::Group(group) => self.note(group.flags()),
            Ast::ClassUnicode(_) => self.add(WIDEST),
            _ => {}
        }
        Ok(())
    }

    fn visit_class_set_item_pre(&mut self, item: &ClassSetItem) -> Result<(), Infallible> {
        self.add(match item {
            ClassSetItem::Range(range) => range.end.c as u64 - range.start.c as u64 + 1,
            ClassSetItem::Ascii(class) if class.negated => WIDEST,
            ClassSetItem::Perl(class) if class.negated => WIDEST,
            ClassSetItem::Unicode(_) | ClassSetItem::Bracketed(_) => WIDEST,
            _ => 1,
        });
        Ok(())
    }
}
