//! The canonical form of a spec. It keeps comments, single blank lines and the order of things.

use std::path::Path;

use crate::Diagnostics;
use crate::diagnostic::Report;
use crate::source::{File, Span, decode, unreadable};
use crate::syntax::number::{Unit, grouped};
use crate::syntax::{Argument, Block, Entry, Form, Item, Label, Value, parse, quoted};

/// A call or a list that would pass this column gets a line for each argument.
const WIDTH: usize = 120;
const INDENT: usize = 2;

/// Formats one file, which need only parse. `path` names it in errors.
pub fn format(path: &Path, bytes: &[u8]) -> Result<String, Diagnostics> {
    let report = Report::default();
    let text = match decode(bytes) {
        Ok(text) => text,
        Err(cause) => {
            report.add(unreadable(path, None, &cause));
            return Err(report.finish(Vec::new()));
        }
    };
    let Some(document) = parse(0, &text, &report) else {
        return Err(report.finish(vec![File { path: path.into(), text, used_at: None }]));
    };
    let printer = Printer { text: &text, comments: &document.comments };
    let parts: Vec<_> = document.items.iter().map(Part::Item).collect();
    Ok(printer.lines(&parts, 0, text.len(), 0))
}

/// What takes a line of its own: an item of a block, or an argument of a call that was broken up.
#[derive(Clone, Copy)]
enum Part<'a> {
    Item(&'a Item),
    Argument(&'a Argument),
}

enum Row<'a> {
    Blank,
    Comment(&'a str),
    /// With the comment that ends its last line.
    Part(Part<'a>, Option<&'a str>),
}

impl<'a> Part<'a> {
    fn span(self) -> Span {
        match self {
            Part::Item(item) => item.span(),
            Part::Argument(argument) => argument.span(),
        }
    }

    fn value(self) -> Option<&'a Value> {
        match self {
            Part::Item(Item::Entry(entry)) | Part::Argument(Argument::Named(entry)) => {
                Some(&entry.value)
            }
            Part::Argument(Argument::Plain(value)) => Some(value),
            Part::Item(_) => None,
        }
    }

    /// Comments before this offset have no place inside the part, so they go above it.
    fn hoists_to(self) -> usize {
        match self.value() {
            Some(Value { form: Form::Product(_), span }) => span.end,
            Some(value) => value.span.start,
            None => self.span().start,
        }
    }
}

struct Printer<'a> {
    text: &'a str,
    comments: &'a [Span],
}

impl<'a> Printer<'a> {
    fn comments(&self, start: usize, end: usize) -> &'a [Span] {
        let index = |offset| self.comments.partition_point(|comment| comment.start < offset);
        &self.comments[index(start)..index(end)]
    }

    fn comment(&self, span: &Span) -> &'a str {
        self.text[span.start..span.end].trim_end()
    }

    /// The comment that follows offset `at` on its line, if it starts before `end`.
    fn trailing(&self, at: usize, end: usize) -> Option<&'a Span> {
        self.comments(at, end).first().filter(|next| !self.text[at..next.start].contains('\n'))
    }

    /// `parts`, and all else between offsets `start` and `end`.
    fn rows(&self, parts: &[Part<'a>], start: usize, end: usize) -> Vec<Row<'a>> {
        let (mut rows, mut at) = (Vec::new(), start);
        let keep_blank = |rows: &mut Vec<Row>, from: usize, to: usize| {
            if !rows.is_empty() && self.text[from..to].matches('\n').count() > 1 {
                rows.push(Row::Blank);
            }
        };
        let start_of = |index: usize| parts.get(index).map_or(end, |part| part.span().start);
        for index in 0..=parts.len() {
            for comment in self.comments(at, start_of(index)) {
                keep_blank(&mut rows, at, comment.start);
                rows.push(Row::Comment(self.comment(comment)));
                at = comment.end;
            }
            let Some(&part) = parts.get(index) else { break };
            let span = part.span();
            keep_blank(&mut rows, at, span.start);
            let hoisted = self.comments(span.start, part.hoists_to()).iter();
            rows.extend(hoisted.map(|comment| Row::Comment(self.comment(comment))));
            let trailing = self.trailing(span.end, start_of(index + 1));
            rows.push(Row::Part(part, trailing.map(|comment| self.comment(comment))));
            at = trailing.map_or(span.end, |comment| comment.end);
        }
        rows
    }

    /// Between blank lines and blocks, `=` signs line up, and so do the comments that end lines.
    fn lines(&self, parts: &[Part<'a>], start: usize, end: usize, indent: usize) -> String {
        let rows = self.rows(parts, start, end);
        let joins =
            |row: &Row| !matches!(row, Row::Blank | Row::Part(Part::Item(Item::Block(_)), _));
        let mut out = String::new();
        for group in rows.chunk_by(|above, below| joins(above) && joins(below)) {
            let key_width = |row: &Row| match row {
                Row::Part(Part::Item(Item::Entry(entry)), _) => entry.key.text.len(),
                _ => 0,
            };
            let key_width = group.iter().map(key_width).max().unwrap_or(0);
            let line = |row: &Row<'a>| match *row {
                Row::Blank => (String::new(), None),
                Row::Comment(comment) => (format!("{:indent$}{comment}", ""), None),
                Row::Part(part, trailing) => {
                    (format!("{:indent$}{}", "", self.part(part, indent, key_width)), trailing)
                }
            };
            let lines: Vec<_> = group.iter().map(line).collect();
            let width = |text: &str| text.rsplit('\n').next().unwrap_or(text).chars().count();
            let commented = lines.iter().filter(|(_, trailing)| trailing.is_some());
            let column = commented.map(|(text, _)| width(text)).max().unwrap_or(0).min(WIDTH);
            for (text, trailing) in lines {
                let gap = " ".repeat(column.saturating_sub(width(&text)) + 2);
                out += &text;
                out.extend(trailing.map(|comment| gap + comment));
                out.push('\n');
            }
        }
        out
    }

    fn part(&self, part: Part<'a>, indent: usize, key_width: usize) -> String {
        match part {
            Part::Item(Item::Version { number, .. }) => format!("plimsoll {number}"),
            Part::Item(Item::Use { path, .. }) => format!("use {}", quoted(path)),
            Part::Item(Item::Block(block)) => self.block(block, indent),
            Part::Item(Item::Entry(entry)) => self.entry(entry, indent, key_width.min(WIDTH / 4)),
            Part::Argument(Argument::Named(entry)) => self.entry(entry, indent, 0) + ",",
            Part::Argument(Argument::Plain(value)) => self.value(value, indent, indent) + ",",
        }
    }

    fn block(&self, block: &'a Block, indent: usize) -> String {
        let mut head = block.kind.text.clone();
        let mut separator = " ";
        for label in &block.labels {
            head += std::mem::replace(&mut separator, " ");
            match label {
                Label::Name(name) => head += &name.text,
                Label::Range { numbers, .. } => {
                    let joined = ["", "..", " step "].into_iter().zip(numbers);
                    head.extend(joined.flat_map(|(joint, number)| [joint, number]));
                    separator = ", ";
                }
            }
        }
        let parts: Vec<_> = block.items.iter().map(Part::Item).collect();
        self.bracketed(head + " {", &parts, block.head.end, block.body.end, indent) + "}"
    }

    /// `opening`, then `parts` one level deeper, up to where the closing bracket goes.
    fn bracketed(
        &self,
        opening: String,
        parts: &[Part<'a>],
        start: usize,
        end: usize,
        indent: usize,
    ) -> String {
        let trailing = self.trailing(start, parts.first().map_or(end, |part| part.span().start));
        let inside =
            self.lines(parts, trailing.map_or(start, |span| span.end), end, indent + INDENT);
        match trailing {
            None if inside.is_empty() => opening,
            None => format!("{opening}\n{inside}{:indent$}", ""),
            Some(span) => format!("{opening}  {}\n{inside}{:indent$}", self.comment(span), ""),
        }
    }

    fn entry(&self, entry: &'a Entry, indent: usize, key_width: usize) -> String {
        let key = format!("{:key_width$} = ", entry.key.text);
        match &entry.value.form {
            // The only word whose case matters.
            Form::Word(name) if entry.key.text == "model" => key + name,
            _ => format!("{key}{}", self.value(&entry.value, indent, indent + key.len())),
        }
    }

    fn value(&self, value: &'a Value, indent: usize, column: usize) -> String {
        let (flat, Span { start, end, .. }) = (self.flat(value), value.span);
        let fits = column + flat.chars().count() < WIDTH && self.comments(start, end).is_empty();
        let (opening, arguments, closing) = match &value.form {
            Form::Call { name, arguments } if !fits => {
                (name.text.to_lowercase() + "(", arguments, ")")
            }
            Form::List(arguments) if !fits => ("[".into(), arguments, "]"),
            _ => return flat,
        };
        let parts: Vec<_> = arguments.iter().map(Part::Argument).collect();
        self.bracketed(opening, &parts, start, end, indent) + closing
    }

    fn flat(&self, value: &Value) -> String {
        let argument = |argument: &Argument| match argument {
            Argument::Named(Entry { key, value }) => format!("{} = {}", key.text, self.flat(value)),
            Argument::Plain(value) => self.flat(value),
        };
        let joined = |all: &[Argument]| all.iter().map(argument).collect::<Vec<_>>().join(", ");
        match &value.form {
            Form::Quantity { number, unit } => match Unit::named(unit) {
                Some(unit) => quantity(number, unit),
                None => self.text[value.span.start..value.span.end].into(),
            },
            Form::Word(word) => word.to_lowercase(),
            Form::Text(text) => quoted(text),
            Form::List(items) => format!("[{}]", joined(items)),
            Form::Call { name, arguments } => {
                format!("{}({})", name.text.to_lowercase(), joined(arguments))
            }
            Form::Product(factors) => {
                format!("{} * {}", self.flat(&factors[0]), self.flat(&factors[1]))
            }
        }
    }
}

fn quantity(number: &str, unit: Unit) -> String {
    let digits = number.replace('_', "");
    let is_plural = unit.spelling.starts_with(' ') && unit.spelling.len() > " s".len();
    match unit.spelling.strip_suffix('s') {
        Some(singular) if digits == "1" && is_plural => format!("1{singular}"),
        _ if digits.bytes().all(|digit| digit.is_ascii_digit()) => {
            grouped(&digits, '_') + unit.spelling
        }
        _ => format!("{number}{}", unit.spelling),
    }
}
