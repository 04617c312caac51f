//! Text to a tree of blocks, entries and values, none of which has a meaning yet.

pub(crate) mod number;
mod parse;
mod scan;

pub(crate) use parse::parse;
pub(crate) use scan::closers;

use crate::source::Span;

/// One parsed file.
pub(crate) struct Document {
    pub items: Vec<Item>,
    /// In order; each runs from its `#` to the end of its line.
    pub comments: Vec<Span>,
}

pub(crate) enum Item {
    Version { number: String, span: Span },
    Use { path: String, span: Span },
    Entry(Entry),
    Block(Block),
}

pub(crate) struct Name {
    pub text: String,
    pub span: Span,
}

/// `key = value`.
pub(crate) struct Entry {
    pub key: Name,
    pub value: Value,
}

/// `kind labels… { items… }`.
pub(crate) struct Block {
    pub kind: Name,
    pub labels: Vec<Label>,
    pub items: Vec<Item>,
    /// The kind and the labels.
    pub head: Span,
    /// From `{` to `}`.
    pub body: Span,
}

pub(crate) enum Label {
    Name(Name),
    /// `first`, `first..end` or `first..end step n`: one to three numbers.
    Range {
        numbers: Vec<String>,
        span: Span,
    },
}

pub(crate) struct Value {
    pub form: Form,
    pub span: Span,
}

pub(crate) enum Form {
    /// `unit` is the words after the number, run together.
    Quantity {
        number: String,
        unit: String,
    },
    Word(String),
    Text(String),
    List(Vec<Argument>),
    Call {
        name: Name,
        arguments: Vec<Argument>,
    },
    Product(Box<[Value; 2]>),
}

pub(crate) enum Argument {
    Named(Entry),
    Plain(Value),
}

impl Item {
    pub fn span(&self) -> Span {
        match self {
            Item::Version { span, .. } | Item::Use { span, .. } => *span,
            Item::Entry(entry) => entry.span(),
            Item::Block(block) => block.head.to(block.body),
        }
    }
}

impl Entry {
    pub fn span(&self) -> Span {
        self.key.span.to(self.value.span)
    }
}

impl Label {
    pub fn span(&self) -> Span {
        match self {
            Label::Name(Name { span, .. }) | Label::Range { span, .. } => *span,
        }
    }
}

impl Argument {
    pub fn span(&self) -> Span {
        match self {
            Argument::Named(entry) => entry.span(),
            Argument::Plain(value) => value.span,
        }
    }
}

/// `text` as a string literal of the language.
pub(crate) fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}
