//! Finds the tensors of a checkpoint that a model has ignored.

use std::sync::atomic::Ordering;

pub use plimsoll_ir::matches;

use crate::{Error, Result, Weights};

/// How many unread tensors an error lists by name.
const NAMED_TENSORS: usize = 5;

impl Weights {
    /// After loading, fails if the model ignored a tensor: a bias or a layer that the spec lacks
    /// would otherwise give wrong answers in silence. In `excused` names, `*` stands for any text.
    pub fn check_all_read(&self, excused: &[String]) -> Result<()> {
        let excused = |name: &str| excused.iter().any(|glob| matches(glob, name));
        let unread: Vec<_> = (self.tensors.iter())
            .filter(|(name, tensor)| !tensor.read.load(Ordering::Relaxed) && !excused(name))
            .map(|(name, _)| name.as_str())
            .collect();
        if unread.is_empty() {
            return Ok(());
        }
        let (named, rest) = unread.split_at(unread.len().min(NAMED_TENSORS));
        let more =
            if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
        Err(Error::Unread(named.join(", ") + &more))
    }
}
