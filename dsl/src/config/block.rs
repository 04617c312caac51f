//! A block as a `config.json` describes it. Each setting is given once, and is then both written
//! as a spec's text and compared with a spec's `T`.

use serde_json::Value;

use super::file::Config;
use super::said::{Said, Term};

type Check<T> = Box<dyn Fn(&T) -> Vec<String>>;

pub(crate) struct Block<T> {
    name: String,
    /// Among the cases of a choice, its place.
    rank: usize,
    pub arguments: Vec<Argument>,
    /// Why it cannot be written.
    pub faults: Vec<String>,
    checks: Vec<Check<T>>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Argument {
    pub key: &'static str,
    /// Where layers differ, the value of the lowest rank is written as their usual one.
    pub rank: usize,
    pub text: String,
}

/// One of the blocks that a word of the file chooses between.
pub(super) struct Case<T> {
    word: &'static str,
    is: Box<dyn Fn(&T) -> bool>,
    block: Block<T>,
}

impl<T: 'static> Block<T> {
    pub fn new(name: impl Into<String>) -> Block<T> {
        let (arguments, faults, checks) = Default::default();
        Block { name: name.into(), rank: 0, arguments, faults, checks }
    }

    /// An argument, and where a spec's block has it.
    pub fn set<V: Term>(self, key: &'static str, said: Said<V>, get: fn(&T) -> V) -> Self {
        self.write(key, &said).holds(key, said, get)
    }

    /// An argument that is written only if the file has its key.
    pub fn optional<V: Term>(self, key: &'static str, said: Said<V>, get: fn(&T) -> V) -> Self {
        if said.stated() == Ok(None) {
            self.holds(key, said, get)
        } else {
            self.set(key, said, get)
        }
    }

    /// An argument that is a block.
    pub fn block<U: 'static>(
        mut self,
        key: &'static str,
        block: Block<U>,
        get: fn(&T) -> U,
    ) -> Self {
        self.arguments.push(Argument { key, rank: block.rank, text: block.text() });
        self.faults.extend_from_slice(&block.faults);
        self.check(move |it| block.differences(&get(it)))
    }

    /// An argument that is `false` unless it is written.
    pub fn flag(self, key: &'static str, said: Said<bool>, get: fn(&T) -> bool) -> Self {
        self.set(key, said, get).unless("false")
    }

    /// Leaves the last argument out if it has this text, which is the language's default.
    pub fn unless(mut self, default: &str) -> Self {
        self.arguments.pop_if(|last| last.text == default);
        self
    }

    /// Something that a spec must agree on, and that is no argument.
    pub fn holds<V: Term>(self, what: &'static str, said: Said<V>, get: fn(&T) -> V) -> Self {
        let place = format!("`{what}` of `{}`", self.name);
        self.check(move |it| {
            let ours = get(it);
            Vec::from_iter(difference(&place, &ours.text(), &said, |theirs| theirs.is_same(&ours)))
        })
    }

    /// An argument for which a spec may also have any value that `allows` does.
    pub fn bounds<V: Term>(
        self,
        key: &'static str,
        said: Said<V>,
        get: fn(&T) -> V,
        allows: impl Fn(&T, &V) -> bool + 'static,
    ) -> Self {
        let place = format!("`{key}` of `{}`", self.name);
        self.write(key, &said).check(move |it| {
            Vec::from_iter(difference(&place, &get(it).text(), &said, |most| allows(it, most)))
        })
    }

    /// Keys for which the block has no argument: each must be absent, or one of `allowed`.
    pub fn only(self, what: &str, config: &Config, keys: &str, allowed: &[Value]) -> Self {
        let refusals = config.refusals(keys, allowed);
        self.refusing(refusals.iter().map(|line| format!("{line} ({what})")).collect())
    }

    /// Faults of the file, whatever the spec.
    pub fn refusing(mut self, refusals: Vec<String>) -> Self {
        self.faults.extend_from_slice(&refusals);
        self.check(move |_| refusals.clone())
    }

    /// Makes it the case that `word` chooses. `get` finds it in a spec that has this case.
    pub(super) fn when<U>(self, word: &'static str, get: fn(&U) -> Option<T>) -> Case<U>
    where
        U: 'static,
    {
        let (arguments, faults) = (self.arguments.clone(), self.faults.clone());
        let block = Block { arguments, faults, ..Block::new(self.name.clone()) };
        let block = block.check(move |it| get(it).map_or(Vec::new(), |it| self.differences(&it)));
        Case { word, is: Box::new(move |it| get(it).is_some()), block }
    }

    /// It is written as the case that `word` names, and compared as the case that a spec has.
    pub(super) fn one_of(what: &'static str, word: Said<String>, cases: Vec<Case<T>>) -> Block<T> {
        let chosen = word.value().and_then(|text| {
            cases.iter().position(|case| case.word == text).ok_or_else(|| {
                let words: Vec<_> = cases.iter().map(|case| format!("{:?}", case.word)).collect();
                let source = word.held.iter().flatten().map(|(_, source)| source).next();
                source.map_or(text, |source| source.must_be(&words.join(" or ")))
            })
        });
        let block = match chosen {
            Ok(rank) => {
                let Block { name, arguments, faults, .. } = &cases[rank].block;
                let (arguments, faults) = (arguments.clone(), faults.clone());
                Block { rank, arguments, faults, ..Block::new(name) }
            }
            Err(fault) => Block { faults: vec![fault], ..Block::new(what) },
        };
        block.check(move |it| {
            let Some(Case { word: ours, block, .. }) = cases.iter().find(|case| (case.is)(it))
            else {
                return vec![format!(
                    "`{what}`: the spec has a block that no config.json describes"
                )];
            };
            let kind =
                difference(&format!("`{what}`"), &block.name, &word, |theirs| theirs == ours);
            kind.into_iter().chain(block.differences(it)).collect()
        })
    }

    fn write<V: Term>(mut self, key: &'static str, said: &Said<V>) -> Self {
        match said.value() {
            Ok(value) => self.arguments.push(Argument { key, rank: 0, text: value.text() }),
            Err(fault) => self.faults.push(fault),
        }
        self
    }

    fn check(mut self, check: impl Fn(&T) -> Vec<String> + 'static) -> Self {
        self.checks.push(Box::new(check));
        self
    }

    /// A spec's block for which `is_excused` holds is not compared.
    pub fn except(mut self, is_excused: impl Fn(&T) -> bool + 'static) -> Self {
        let checks = std::mem::take(&mut self.checks);
        self.check(move |it| {
            checks.iter().filter(|_| !is_excused(it)).flat_map(|check| check(it)).collect()
        })
    }

    /// As a spec spells it.
    pub fn text(&self) -> String {
        let arguments: Vec<_> = self.arguments.iter().map(Argument::to_string).collect();
        match &arguments[..] {
            [] => self.name.clone(),
            arguments => format!("{}({})", self.name, arguments.join(", ")),
        }
    }

    /// A line for each way in which a spec's block is not this one.
    pub fn differences(&self, block: &T) -> Vec<String> {
        self.checks.iter().flat_map(|check| check(block)).collect()
    }
}

impl std::fmt::Display for Argument {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{} = {}", self.key, self.text)
    }
}

fn difference<V>(
    place: &str,
    ours: &str,
    said: &Said<V>,
    agrees: impl FnOnce(&V) -> bool,
) -> Option<String> {
    match &said.held {
        Ok(Some((theirs, source))) if !agrees(theirs) => {
            Some(format!("{place}: the spec has {ours}, but config.json has {source}"))
        }
        Ok(_) => None,
        Err(fault) => Some(format!("{place}: the spec has {ours}, and {fault}")),
    }
}
