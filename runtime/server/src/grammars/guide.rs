//! One choice's grammar, as the engine sees it. Nothing that it does on the engine's thread waits.

use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use plimsoll_engine::Constraint;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};

use super::process::Process;
use super::wire::{self, Mask, Step};
use super::{CHOICE_BYTES, COMPILE_BYTES, Compiled, Refusal, over_memory};

/// A sequence keeps its pages while it waits for a mask, so its masks must keep up: they may take
/// this long each, turns included, and fall this far behind that pace.
const PACE: Duration = Duration::from_millis(250);
const PATIENCE: Duration = Duration::from_secs(60);

/// Why a guide failed, if it did. The engine passes on only the words.
pub type Verdict = Arc<OnceLock<Refusal>>;

/// Dropping it stops its work.
pub struct Guide {
    mask: Mask,
    max_tokens: usize,
    /// The reply is here, or else in the task that takes it past its latest token.
    reply: Option<Reply>,
    task: Option<JoinHandle<Result<(Reply, Step), Refusal>>>,
    runtime: Handle,
    verdict: Verdict,
}

struct Reply {
    compiled: Arc<Compiled>,
    tokens: Vec<u32>,
    /// `None` until its first token, so a choice that waits in the queue costs nothing.
    process: Option<Process>,
    patience: Duration,
}

impl Guide {
    /// Call it within the runtime.
    pub fn new(compiled: &Arc<Compiled>, max_tokens: u32, verdict: Verdict) -> Guide {
        let (mask, compiled) = (compiled.first_mask.clone(), compiled.clone());
        let reply = Some(Reply { compiled, tokens: Vec::new(), process: None, patience: PATIENCE });
        let (max_tokens, runtime) = (max_tokens as usize, Handle::current());
        Guide { mask, max_tokens, reply, task: None, runtime, verdict }
    }
}

impl Constraint for Guide {
    fn mask(&mut self, mask: &mut [u32]) -> Result<(), String> {
        mask.copy_from_slice(&self.mask);
        Ok(())
    }

    fn accept(&mut self, token: u32) -> Result<bool, String> {
        let mut reply = self.reply.take().ok_or("a token came before the last was accepted")?;
        reply.tokens.push(token);
        let needs_mask = reply.tokens.len() < self.max_tokens;
        self.task = Some(self.runtime.spawn(reply.advance_in_time(needs_mask)));
        Ok(false)
    }

    fn poll_accepted(&mut self, context: &mut Context) -> Poll<Result<bool, String>> {
        let Some(task) = &mut self.task else { return Poll::Ready(Ok(false)) };
        let stopped = |_| Err(Refusal::Shortage("the server is stopping".into()));
        let outcome = ready!(Pin::new(task).poll(context)).unwrap_or_else(stopped);
        self.task = None;
        Poll::Ready(match outcome {
            Ok((_, Step::Complete)) => Ok(true),
            Ok((reply, Step::Next(mask))) => {
                (self.reply, self.mask) = (Some(reply), mask);
                Ok(false)
            }
            Err(refusal) => Err(self.verdict.get_or_init(|| refusal).to_string()),
        })
    }
}

impl Drop for Guide {
    fn drop(&mut self) {
        self.task.iter().for_each(JoinHandle::abort);
    }
}

impl Reply {
    async fn advance_in_time(mut self, needs_mask: bool) -> Result<(Reply, Step), Refusal> {
        let began = Instant::now();
        let behind = |_| {
            let limit = format!("{PATIENCE:?} behind a pace of {PACE:?} a token");
            Refusal::Slow(format!("its masks are over the limit of {limit}"))
        };
        let step = timeout(self.patience, self.advance(needs_mask)).await.map_err(behind)??;
        self.patience = (self.patience + PACE).saturating_sub(began.elapsed()).min(PATIENCE);
        Ok((self, step))
    }

    /// Most of a worker's memory is the lexer's cache. When that is full, a fresh worker reads the
    /// reply again, so only a single mask can be too large.
    async fn advance(&mut self, needs_mask: bool) -> Result<Step, Refusal> {
        let turn = self.compiled.account.mask_turn().await;
        if let Some(process) = &mut self.process {
            let latest = wire::write_tokens(&self.tokens[self.tokens.len() - 1..], needs_mask);
            if let Some(step) = process.ask(&latest, turn.clone()).await? {
                return Ok(step);
            }
            self.process = None;
        }
        let process = self.process.insert(self.compiled.begin(&turn).await?);
        let step = process.ask(&wire::write_tokens(&self.tokens, needs_mask), turn).await?;
        step.ok_or_else(|| over_memory(COMPILE_BYTES + CHOICE_BYTES, "one reply"))
    }
}
