//! Passes a run's replies over the deployment's tripwire. Nothing here can change one.

use std::sync::Arc;

use plimsoll_text::{Known, Tripwire, Wire};

use crate::api::request::{Job, Prompt};
use crate::state::State;

/// What reading a prompt takes for each token: its text a few times over, and what is found.
const TOKEN_BYTES: usize = 64;

pub(super) struct Watch {
    tripwire: Arc<Tripwire>,
    /// For each prompt, and for each of its `n` choices.
    known: Vec<Known>,
    wires: Vec<Wire>,
    n: usize,
}

impl Watch {
    /// Reads the job's prompts, if the deployment watches for anything.
    pub async fn new(state: &State, tenant: &Arc<str>, job: &Job) -> Option<Watch> {
        let tripwire = state.tripwire.clone()?;
        let learn = |prompt: &Prompt| {
            let bytes = prompt.ids.iter().flat_map(|&id| state.text.tokenizer.bytes(id));
            tripwire.learn(&Vec::from_iter(bytes.copied()))
        };
        let turn = state.room.workspace.turn(tenant, job.prompt_tokens() * TOKEN_BYTES).await;
        Some(Watch {
            known: turn.run(|| job.prompts.iter().map(learn).collect()),
            wires: job.choices().map(|_| Wire::default()).collect(),
            n: job.options.n() as usize,
            tripwire,
        })
    }

    pub fn held_bytes(&self) -> usize {
        self.known.iter().map(Known::bytes).sum::<usize>() + self.wires.len() * Wire::BYTES
    }

    pub fn push(&mut self, index: usize, token: &[u8]) {
        self.wires[index].push(token, &self.tripwire, &self.known[index / self.n]);
    }

    /// The kinds that any choice tripped.
    pub fn finish(self) -> Vec<&'static str> {
        let finish =
            |(index, wire): (usize, Wire)| wire.finish(&self.tripwire, &self.known[index / self.n]);
        let mut kinds: Vec<_> = self.wires.into_iter().enumerate().flat_map(finish).collect();
        kinds.sort_unstable();
        kinds.dedup();
        kinds
    }
}
