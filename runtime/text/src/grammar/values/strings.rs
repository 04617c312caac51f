//! The texts that a schema allows as a string, before any quoting.

use llguidance::regex_to_lark;
use regex_syntax::ast::parse::Parser;
use regex_syntax::ast::{AssertionKind, Ast};
use serde_json::Value;

use super::Values;
use crate::branches::{Branch, STRING};
use crate::grammar::lark::{ANY_TEXT, one_of};

const DATE: &str = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)\
    |(0[13578]|1[02])-31)|([0-9]{2}(0[48]|[2468][048]|[13579][26])|2000)-02-29";
const TIME: &str =
    r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])";
const CLOCK: &str = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)";
const LABEL: &str = "[0-9A-Za-z]([0-9A-Za-z-]{0,61}[0-9A-Za-z])?";
const OCTET: &str = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
const HEX: &str = "[0-9A-Fa-f]";

/// No reply has room for a longer string.
const MAX_LENGTH: u64 = 1 << 24;

impl Values<'_, '_> {
    /// A terminal's expression.
    pub(super) fn string(&mut self, branch: &Branch) -> Result<String, String> {
        self.check(branch, STRING, &["minLength", "maxLength", "pattern", "format"])?;
        let mut demands = Vec::new();
        if let Some(literals) = &branch.literals {
            demands.push(one_of(&Vec::from_iter(literals.iter().filter_map(|it| it.as_str()))));
        }
        let length = |keyword| branch.rule(keyword).and_then(Value::as_f64).map(|it| it as u64);
        let most = length("maxLength").filter(|&most| most < MAX_LENGTH);
        let least = length("minLength").unwrap_or(0);
        if least > most.unwrap_or(MAX_LENGTH) {
            return Err("no text can satisfy its `minLength`".into());
        } else if least > 0 || most.is_some() {
            let most = most.map(|most| most.to_string()).unwrap_or_default();
            demands.push(format!("/(?s:.{{{least},{most}}})/"));
        }
        let regexes: [(_, fn(&str) -> _); 2] = [("pattern", whole_match), ("format", of_format)];
        for (keyword, regex) in regexes {
            self.spend(branch.rule(keyword).and_then(Value::as_str).map_or(0, str::len))?;
            match branch.rule(keyword).map(|rule| rule.as_str().and_then(regex)) {
                Some(Some(regex)) => demands.push(format!("/(?:{})/", regex_to_lark(&regex, "dw"))),
                Some(None) => self.pass_over(keyword)?,
                None => {}
            }
        }
        self.spend(demands.iter().map(String::len).sum())?;
        Ok(if demands.is_empty() { ANY_TEXT.into() } else { format!("({})", demands.join(" & ")) })
    }
}

/// A schema's pattern may match anywhere, unless it is anchored. A grammar's must match whole.
fn whole_match(pattern: &str) -> Option<String> {
    let parsed = Parser::new().parse(pattern).ok()?;
    let options = match &parsed {
        Ast::Alternation(all) => &all.asts[..],
        only => std::slice::from_ref(only),
    };
    let whole = |option: &Ast| {
        let parts = match option {
            Ast::Concat(all) => &all.asts[..],
            only => std::slice::from_ref(only),
        };
        let is = |part: &Ast, kind| matches!(part, Ast::Assertion(it) if it.kind == kind);
        let first = parts.iter().position(|part| !matches!(part, Ast::Flags(_)));
        let start = first.filter(|&first| is(&parts[first], AssertionKind::StartLine));
        let end = parts.len().checked_sub(1).filter(|&it| is(&parts[it], AssertionKind::EndLine));
        let kept = parts.iter().enumerate().filter(|(at, _)| ![start, end].contains(&Some(*at)));
        let text =
            |(_, part): (_, &Ast)| &pattern[part.span().start.offset..part.span().end.offset];
        let [before, after] = [start, end].map(|it| if it.is_some() { "" } else { "(?s:.*)" });
        format!("{before}{}{after}", kept.map(text).collect::<String>())
    };
    Some(options.iter().map(whole).collect::<Vec<_>>().join("|"))
}

/// The usual spellings of each format.
fn of_format(name: &str) -> Option<String> {
    let host = format!(r"{LABEL}(\.{LABEL})*");
    let groups = |most: usize| match most {
        0 => String::new(),
        _ => format!("({HEX}{{1,4}}(:{HEX}{{1,4}}){{0,{}}})?", most - 1),
    };
    Some(match name {
        "date" => DATE.into(),
        "time" => TIME.into(),
        "date-time" => format!("({DATE})T{TIME}"),
        "duration" => {
            let days = "[0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D";
            format!("P(({days})({CLOCK})?|{CLOCK}|[0-9]+W)")
        }
        "hostname" => host,
        "email" => format!(r"[\w%+'-]+(\.[\w%+'-]+)*@{host}"),
        "ipv4" => format!(r"{OCTET}(\.{OCTET}){{3}}"),
        "ipv6" => {
            let short = (0..8).map(|left| format!("|{}::{}", groups(left), groups(7 - left)));
            format!("{HEX}{{1,4}}(:{HEX}{{1,4}}){{7}}{}", short.collect::<String>())
        }
        "uuid" => format!("{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}"),
        "uri" => {
            let part = format!(r"([\w.~!$&'()*+,;=:@/?-]|%{HEX}{{2}})*");
            format!("[A-Za-z][0-9A-Za-z+.-]*:{part}(#{part})?")
        }
        _ => return None,
    })
}
