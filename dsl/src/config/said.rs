//! What a `config.json` says of one setting, and what follows where it says nothing.

use std::fmt;

use plimsoll_capacity::Tokens;

use crate::diagnostic::clipped;
use crate::model::{Activation, Pairing, Routing};
use crate::syntax::number::literal;

/// Real numbers that differ by no more than this part are one number, rounded in two ways.
const TOLERANCE: f64 = 1e-6;

/// A value, or a line that says what is wrong with the file.
pub(crate) type Reading<V> = Result<V, String>;

/// A value that a spec can hold.
pub(crate) trait Term: Clone + PartialEq + 'static {
    /// As a spec spells it.
    fn text(&self) -> String;

    fn is_same(&self, other: &Self) -> bool {
        self == other
    }
}

macro_rules! terms {
    ($($kind:ty: |$value:ident| $text:expr;)*) => {
        $(impl Term for $kind {
            fn text(&self) -> String {
                let $value = self;
                $text.to_string()
            }
        })*
    };
}

terms! {
    u32: |count| count;
    bool: |flag| flag;
    String: |word| word;
    &'static str: |word| word;
    Vec<u32>: |list| format!("{list:?}");
    Tokens: |tokens| format!("{} tokens", tokens.0);
    Activation: |activation| match activation {
        Activation::Silu => "swiglu".into(),
        Activation::Gelu => "geglu".into(),
        Activation::Clamped(limit) => format!("clamped(limit = {limit})"),
        Activation::Sigmoid => "sigmoid".into(),
    };
    Pairing: |pairing| match pairing {
        Pairing::Halves => "halves",
        Pairing::Neighbours => "neighbours",
    };
    Routing: |routing| Routing::WORDS[*routing as usize].0;
}

impl<V: Term> Term for Option<V> {
    fn text(&self) -> String {
        self.as_ref().map_or("none".into(), V::text)
    }

    fn is_same(&self, other: &Self) -> bool {
        self.as_ref().zip(other.as_ref()).map_or(self == other, |(one, other)| one.is_same(other))
    }
}

impl Term for Vec<f64> {
    fn text(&self) -> String {
        format!("[{}]", self.iter().map(f64::text).collect::<Vec<_>>().join(", "))
    }

    fn is_same(&self, other: &Self) -> bool {
        self.len() == other.len() && self.iter().zip(other).all(|(one, other)| one.is_same(other))
    }
}

impl Term for f64 {
    /// The shortest text that reads back as this number.
    fn text(&self) -> String {
        if self.fract() == 0.0 && (0.0..1e15).contains(self) {
            literal(*self as u64)
        } else {
            format!("{self:?}")
        }
    }

    fn is_same(&self, other: &f64) -> bool {
        (self - other).abs() <= TOLERANCE * self.abs().max(other.abs())
    }
}

/// How the file gives a value. `Display` completes "config.json has …".
#[derive(Clone)]
pub(crate) enum Source {
    Key { key: String, written: String },
    Default { keys: String, meaning: String },
}

impl Source {
    pub fn must_be(&self, kind: &str) -> String {
        match self {
            Source::Key { key, written } => format!("`{key}` is {written}, but must be {kind}"),
            Source::Default { .. } => format!("config.json has {self}, but it must be {kind}"),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Source::Key { key, written } => write!(out, "{key} = {written}"),
            Source::Default { keys, meaning } => write!(out, "no {keys}, which means {meaning}"),
        }
    }
}

/// One setting. A spec is held to a key that is there, and to a default given with [`Said::or`].
#[derive(Clone)]
pub(crate) struct Said<V> {
    /// Its spellings, for messages.
    keys: Vec<String>,
    pub(super) held: Reading<Option<(V, Source)>>,
    /// What `import` writes, if not that.
    written: Option<Reading<V>>,
}

impl<V: Term> Said<V> {
    pub(super) fn new(keys: Vec<String>, held: Reading<Option<(V, Source)>>) -> Said<V> {
        Said { keys, held, written: None }
    }

    /// A setting that has no key: only the tensors can contradict a spec.
    pub fn by_family(value: V) -> Said<V> {
        Said::new(Vec::new(), Ok(None)).always(value)
    }

    /// A value that the file gives in some other way than by one key's own.
    pub(super) fn because(key: &str, written: &str, value: V) -> Said<V> {
        let source = Source::Key { key: key.into(), written: written.into() };
        Said::new(vec![key.into()], Ok(Some((value, source))))
    }

    /// What transformers assumes where the key is absent.
    pub fn or(self, default: impl Into<Option<V>>) -> Said<V> {
        let Some(default) = default.into() else { return self };
        let source = Source::Default { keys: self.keys.join(" or "), meaning: default.text() };
        self.or_else(Said::new(Vec::new(), Ok(Some((default, source)))))
    }

    /// The setting that transformers reads where this one is absent.
    pub fn or_else(self, other: Said<V>) -> Said<V> {
        let keys = if self.keys.is_empty() { other.keys.clone() } else { self.keys.clone() };
        if matches!(self.held, Ok(None)) { Said { keys, ..other } } else { self }
    }

    /// What `import` writes where the key is absent. It decides which tensors exist or their
    /// shapes, so loading is the better judge of a spec that has something else.
    pub fn usually(self, usual: Reading<V>) -> Said<V> {
        if matches!(self.held, Ok(None)) { Said { written: Some(usual), ..self } } else { self }
    }

    /// The family's code has this value whatever the key says, so `import` takes no other.
    pub fn always(self, value: V) -> Said<V> {
        Said { written: Some(Ok(value)), ..self }
    }

    pub fn map<W>(self, convert: impl Fn(V) -> W) -> Said<W> {
        let held = self.held.map(|held| held.map(|(value, source)| (convert(value), source)));
        Said { keys: self.keys, held, written: self.written.map(|written| written.map(convert)) }
    }

    /// `None` where the key is absent.
    pub fn or_none(self) -> Said<Option<V>> {
        self.map(Some).or(Some(None))
    }

    /// The value of a key that is there.
    pub fn stated(&self) -> Reading<Option<V>> {
        let held = self.held.clone()?.filter(|(_, source)| matches!(source, Source::Key { .. }));
        Ok(held.map(|(value, _)| value))
    }

    /// What `import` writes.
    pub fn value(&self) -> Reading<V> {
        let held = self.held.clone()?.map(|(value, _)| Ok(value));
        let missing = || Err(format!("config.json has no `{}`", self.keys.join("` or `")));
        self.written.clone().or(held).unwrap_or_else(missing)
    }

    /// Says that the value is one item of its key's list.
    pub(super) fn at(mut self, index: usize) -> Said<V> {
        if let Ok(Some((value, Source::Key { key, written }))) = &mut self.held {
            (*key, *written) = (format!("{key}[{index}]"), clipped(&format!("{:?}", value.text())));
        }
        self
    }
}
