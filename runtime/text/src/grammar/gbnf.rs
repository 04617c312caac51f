//! Rewrites GBNF, the notation of llama.cpp and XGrammar, in Lark.
//!
//! GBNF has no lexer and llguidance has a greedy one, so the two agree only where that has no
//! choice. A grammar without recursion becomes a single terminal. In any other, each character is
//! a terminal.

use std::collections::HashMap;
use std::iter::Peekable;
use std::str::Chars;

use super::lark::literal;

enum Token {
    Name(String),
    Define,
    Text(String),
    /// A regular expression for one character.
    Class(String),
    /// A bracket, a bar or a repetition, which Lark writes alike.
    Sign(String),
}

/// Whether the text is GBNF, and not Lark: its first rule has `::=` where Lark's has `:`.
pub(super) fn is_gbnf(text: &str) -> bool {
    let mut lines = text.lines().map(str::trim).filter(|line| !line.starts_with('#'));
    lines.find_map(|line| Some(line[line.find(':')?..].starts_with("::="))).unwrap_or(false)
}

pub(super) fn to_lark(text: &str) -> Result<String, String> {
    let rules = rules(tokens(text)?)?;
    let mut places = HashMap::new();
    for (place, (name, _)) in rules.iter().enumerate() {
        if places.insert(&**name, place).is_some() {
            return Err(format!("the grammar defines `{name:.99}` twice"));
        }
    }
    let place = |name: &str| {
        places.get(name).copied().ok_or_else(|| format!("the grammar has no rule `{name:.99}`"))
    };
    let uses = |(_, body): &(String, Vec<Token>)| {
        let name = |token: &Token| if let Token::Name(it) = token { Some(place(it)) } else { None };
        body.iter().filter_map(name).collect::<Result<Vec<_>, _>>()
    };
    let is_regular = has_no_cycle(&rules.iter().map(uses).collect::<Result<Vec<_>, _>>()?);
    let prefix = if is_regular { "RULE" } else { "rule" };

    let mut lark = format!("start: {prefix}_{}", place("root")?);
    for (index, (_, body)) in rules.iter().enumerate() {
        lark += &format!("\n{prefix}_{index}:");
        let mut is_empty = true;
        for token in body {
            let word = match token {
                Token::Name(name) => format!("{prefix}_{}", place(name)?),
                Token::Text(text) if is_regular || text.is_empty() => literal(text),
                Token::Text(text) => {
                    let each: Vec<_> = text.chars().map(|it| literal(&it.to_string())).collect();
                    format!("({})", each.join(" "))
                }
                Token::Class(class) => format!("/{class}/"),
                Token::Sign(sign) if is_empty && (sign == "|" || sign == ")") => {
                    format!(r#""" {sign}"#)
                }
                Token::Sign(sign) => sign.clone(),
                Token::Define => return Err("the grammar has `::=` after no name".into()),
            };
            is_empty = matches!(token, Token::Sign(sign) if sign == "|" || sign == "(");
            lark.extend([" ", &word]);
        }
        lark += if is_empty { r#" """# } else { "" };
    }
    Ok(lark)
}

/// A rule lasts until the next name that `::=` follows.
fn rules(tokens: Vec<Token>) -> Result<Vec<(String, Vec<Token>)>, String> {
    let (mut rules, mut tokens) = (Vec::new(), tokens.into_iter().peekable());
    while let Some(token) = tokens.next() {
        match (token, rules.last_mut()) {
            (Token::Name(name), _)
                if tokens.next_if(|it| matches!(it, Token::Define)).is_some() =>
            {
                rules.push((name, Vec::new()));
            }
            (token, Some((_, body))) => body.push(token),
            (_, None) => return Err("the grammar must start with a rule".into()),
        }
    }
    Ok(rules)
}

/// Takes away rules that nothing uses, for as long as there are any.
fn has_no_cycle(uses: &[Vec<usize>]) -> bool {
    let mut users = vec![0; uses.len()];
    uses.iter().flatten().for_each(|&used| users[used] += 1);
    let mut unused: Vec<usize> = (0..uses.len()).filter(|&rule| users[rule] == 0).collect();
    while let Some(rule) = unused.pop() {
        for &used in &uses[rule] {
            users[used] -= 1;
            unused.extend((users[used] == 0).then_some(used));
        }
    }
    users.iter().all(|&count| count == 0)
}

type Reader<'a> = Peekable<Chars<'a>>;

fn tokens(text: &str) -> Result<Vec<Token>, String> {
    let (mut reader, mut tokens) = (text.chars().peekable(), Vec::new());
    let is_in_name = |next: &char| next.is_ascii_alphanumeric() || "-_".contains(*next);
    let run = |reader: &mut Reader, goes_on: &dyn Fn(&char) -> bool| -> String {
        std::iter::from_fn(|| reader.next_if(goes_on)).collect()
    };
    while let Some(first) = reader.next() {
        tokens.push(match first {
            _ if first.is_whitespace() => continue,
            '#' => {
                run(&mut reader, &|next| *next != '\n');
                continue;
            }
            ':' if reader.next() == Some(':') && reader.next() == Some('=') => Token::Define,
            '"' => Token::Text(until(&mut reader, '"')?.into_iter().map(|it| it.0).collect()),
            '[' => Token::Class(class(&until(&mut reader, ']')?)),
            '.' => Token::Class("(?s:.)".into()),
            '(' | ')' | '|' | '*' | '+' | '?' => Token::Sign(first.into()),
            '{' => {
                let counts = run(&mut reader, &|it| it.is_ascii_digit() || ", ".contains(*it));
                reader
                    .next_if_eq(&'}')
                    .ok_or("a repetition in the grammar must be like `{1,3}`")?;
                Token::Sign(format!("{{{counts}}}"))
            }
            _ if is_in_name(&first) => {
                Token::Name(format!("{first}{}", run(&mut reader, &is_in_name)))
            }
            _ => return Err(format!("the grammar has a stray {first:?}")),
        });
    }
    Ok(tokens)
}

/// The characters up to `end`, each with whether it was escaped.
fn until(reader: &mut Reader, end: char) -> Result<Vec<(char, bool)>, String> {
    let (mut found, unclosed) = (Vec::new(), || format!("the grammar lacks a closing `{end}`"));
    loop {
        found.push(match reader.next().ok_or_else(unclosed)? {
            next if next == end => return Ok(found),
            '\\' => (escape(reader).ok_or("the grammar has an unknown escape")?, true),
            next => (next, false),
        });
    }
}

fn escape(reader: &mut Reader) -> Option<char> {
    let digits = match reader.next()? {
        'n' => return Some('\n'),
        'r' => return Some('\r'),
        't' => return Some('\t'),
        'x' => 2,
        'u' => 4,
        'U' => 8,
        other => return other.is_ascii_punctuation().then_some(other),
    };
    let digit = |number: u32, _| Some(number << 4 | reader.next()?.to_digit(16)?);
    char::from_u32((0..digits).try_fold(0, digit)?)
}

/// Every member is written as its number, so that none means anything else to Lark or the regex.
fn class(members: &[(char, bool)]) -> String {
    let (mut class, mut rest) = match members {
        [('^', false), rest @ ..] => (String::from("[^"), rest),
        _ => (String::from("["), members),
    };
    loop {
        let (low, high);
        (low, high, rest) = match rest {
            [(low, _), ('-', false), (high, _), rest @ ..] => (*low, *high, rest),
            [(only, _), rest @ ..] => (*only, *only, rest),
            [] if class == "[^" => return "(?s:.)".into(),
            [] => return class + "]",
        };
        class += &format!(r"\x{{{:x}}}-\x{{{:x}}}", u32::from(low), u32::from(high));
    }
}
