//! Builds the tree from pest's pairs, and explains the lines that match nothing.

use pest::Parser;
use pest::error::{ErrorVariant, InputLocation};
use pest::iterators::{Pair, Pairs};

use super::scan::scan;
use super::{Argument, Block, Document, Entry, Form, Item, Label, Name, Value};
use crate::diagnostic::{Diagnostic, Kind, Report};
use crate::source::Span;

#[derive(pest_derive::Parser)]
#[grammar = "syntax/grammar.pest"]
struct Grammar;

/// Parses the text of file number `file`; `None` if it reported an error.
pub(crate) fn parse(file: usize, text: &str, report: &Report) -> Option<Document> {
    let comments = scan(file, text, report)?;
    let builder = Builder { file, report };
    let whole = Span { file, start: 0, end: text.len() };
    let pairs = Grammar::parse(Rule::file, text)
        .map_err(|error| report.add(unexpected(&error, text, whole)))
        .ok()?;
    Some(Document { items: builder.items(pairs)?, comments })
}

/// Its methods return `None` for junk, which is reported. The grammar rules out every other `None`.
struct Builder<'a> {
    file: usize,
    report: &'a Report,
}

impl Builder<'_> {
    fn items(&self, pairs: Pairs<Rule>) -> Option<Vec<Item>> {
        let pairs = pairs.filter(|pair| pair.as_rule() != Rule::EOI);
        let visited: Vec<_> = pairs.map(|pair| self.item(pair)).collect();
        // Completion goes on around other lines that are unfinished.
        let skips_junk = self.report.cursor.is_some();
        visited.into_iter().filter(|item| item.is_some() || !skips_junk).collect()
    }

    fn item(&self, pair: Pair<Rule>) -> Option<Item> {
        let span = self.span(&pair);
        Some(match pair.as_rule() {
            Rule::version => {
                Item::Version { number: pair.into_inner().next()?.as_str().into(), span }
            }
            Rule::include => Item::Use { path: unquote(pair.into_inner().next()?.as_str()), span },
            Rule::entry => Item::Entry(self.entry(pair)?),
            Rule::block => Item::Block(self.block(pair)?),
            _ => return self.report.fail(junk(pair.as_str(), span)),
        })
    }

    fn block(&self, pair: Pair<Rule>) -> Option<Block> {
        let mut parts = pair.into_inner();
        let (head, body) = (parts.next()?, parts.next()?);
        let (head_span, body_span) = (self.span(&head), self.span(&body));
        let mut words = head.into_inner();
        let kind = self.name(&words.next()?);
        let label = |pair: Pair<Rule>| match pair.as_rule() {
            Rule::name => Label::Name(self.name(&pair)),
            _ => Label::Range {
                span: self.span(&pair),
                numbers: pair.into_inner().map(|number| number.as_str().into()).collect(),
            },
        };
        let labels = words.map(label).collect();
        let items = self.items(body.into_inner())?;
        Some(Block { kind, labels, items, head: head_span, body: body_span })
    }

    fn entry(&self, pair: Pair<Rule>) -> Option<Entry> {
        let mut parts = pair.into_inner();
        Some(Entry { key: self.name(&parts.next()?), value: self.value(parts.nth(1)?)? })
    }

    fn value(&self, pair: Pair<Rule>) -> Option<Value> {
        let mut terms = pair.into_inner();
        let left = self.term(terms.next()?)?;
        let Some(right) = terms.next() else { return Some(left) };
        let right = self.term(right)?;
        Some(Value { span: left.span.to(right.span), form: Form::Product(Box::new([left, right])) })
    }

    fn term(&self, pair: Pair<Rule>) -> Option<Value> {
        let (rule, span, text) = (pair.as_rule(), self.span(&pair), pair.as_str());
        let mut parts = pair.into_inner();
        let form = match rule {
            Rule::quantity => Form::Quantity {
                number: parts.next()?.as_str().into(),
                unit: parts.map(|word| word.as_str()).collect(),
            },
            Rule::text => Form::Text(unquote(text)),
            Rule::list => Form::List(self.arguments(parts)?),
            Rule::call => {
                Form::Call { name: self.name(&parts.next()?), arguments: self.arguments(parts)? }
            }
            _ => Form::Word(text.into()),
        };
        Some(Value { form, span })
    }

    fn arguments(&self, pairs: Pairs<Rule>) -> Option<Vec<Argument>> {
        let argument = |pair: Pair<Rule>| match pair.as_rule() {
            Rule::entry => self.entry(pair).map(Argument::Named),
            _ => self.value(pair).map(Argument::Plain),
        };
        pairs.map(argument).collect()
    }

    fn name(&self, pair: &Pair<Rule>) -> Name {
        Name { text: pair.as_str().into(), span: self.span(pair) }
    }

    fn span(&self, pair: &Pair<Rule>) -> Span {
        Span { file: self.file, start: pair.as_span().start(), end: pair.as_span().end() }
    }
}

fn unquote(literal: &str) -> String {
    let mut characters = literal[1..literal.len() - 1].chars();
    std::iter::from_fn(|| match characters.next()? {
        '\\' => characters.next(),
        other => Some(other),
    })
    .collect()
}

/// Names the habit from another language that `text` shows, or else where it stops making sense.
fn junk(text: &str, span: Span) -> Diagnostic {
    let line = text.lines().next().unwrap_or_default();
    let error = |title: &str| {
        Diagnostic::new(Kind::Syntax, Span { end: span.start + line.len(), ..span }, title)
    };
    let first_word = line.split(|found: char| !found.is_ascii_alphabetic()).next();
    let after_equals = line.split_once('=').map(|(_, value)| value.trim_start());
    if text.starts_with("//") || text.starts_with("/*") {
        error("a comment starts with `#`")
    } else if text.starts_with('{') {
        error("this block has no name").help("`plimsoll import` makes a spec from a config.json")
    } else if first_word == Some("layers") {
        error("these layers cannot be read").help("write `layers 0..30 { … }`; 30 is not included")
    } else if first_word == Some("use") {
        error("`use` takes a path between double quotes").help("write `use \"model.plim\"`")
    } else if after_equals.is_some_and(|value| value.starts_with('{')) {
        error("a block takes no `=`").help("write `worker { … }`")
    } else {
        match Grammar::parse(Rule::strict, text) {
            Err(found) => unexpected(&found, text, span),
            Ok(_) => error("this line cannot be read"),
        }
    }
}

/// `text` lies at `span`.
fn unexpected(error: &pest::error::Error<Rule>, text: &str, span: Span) -> Diagnostic {
    let (InputLocation::Pos(at) | InputLocation::Span((at, _))) = error.location;
    let found = text[at..].chars().next();
    let expects_equals = matches!(
        &error.variant,
        ErrorVariant::ParsingError { positives, .. } if positives[..] == [Rule::equals]
    );
    let title = match found {
        Some('\'') => "strings go between double quotes, not single ones".into(),
        Some(':') => "a key and its value are joined by `=`, not `:`".into(),
        _ if expects_equals => "expected `=` and a value, or `{`, after this name".into(),
        Some(found) => format!("unexpected `{found}`"),
        None => "expected a value".into(),
    };
    let start = span.start + at;
    let end = start + found.map_or(0, char::len_utf8);
    Diagnostic::new(Kind::Syntax, Span { start, end, ..span }, title)
}
