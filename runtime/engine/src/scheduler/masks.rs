//! Sequences whose constraints work on another thread.
//!
//! After each of its tokens such a sequence is out of every step until its next mask is ready. The
//! others wait for it only briefly, so a costly grammar slows nobody but its own reply.

use std::task::{Context, Poll};
use std::time::Duration;

use super::Scheduler;
use super::batch::guarded;
use crate::sequence::State;
use crate::{Failure, Finish};

/// The next step waits for masks for half as long as the last one took, up to this. With no wait, a
/// constrained reply would miss every other step, however quick its masks.
const MAX_WAIT: Duration = Duration::from_millis(5);

impl Scheduler {
    /// Gives a sequence's new token to its constraint, and says whether that ends the reply.
    pub(super) fn constrain(
        &mut self,
        index: usize,
        token: u32,
    ) -> Result<Option<Finish>, Failure> {
        let sequence = &mut self.running[index];
        if let Some(constraint) = &mut sequence.request.constraint
            && guarded(|| constraint.accept(token))?
        {
            return Ok(Some(Finish::Complete));
        }
        let step = self.now.saturating_sub(self.planned_at);
        sequence.awaited = Some(self.now + MAX_WAIT.min(step / 2));
        if sequence.is_done() {
            // Only its end remains, which may hand its pages off: preempting it would lose them.
            sequence.state = State::Active;
        }
        self.poll_constraint(index)
    }

    fn poll_constraint(&mut self, index: usize) -> Result<Option<Finish>, Failure> {
        let sequence = &mut self.running[index];
        if let Some(constraint) = &mut sequence.request.constraint {
            let mut context = Context::from_waker(&self.waker);
            match guarded(|| Ok(constraint.poll_accepted(&mut context)?))? {
                Poll::Pending => return Ok(None),
                Poll::Ready(true) => return Ok(Some(Finish::Complete)),
                Poll::Ready(false) => {}
            }
        }
        sequence.awaited = None;
        Ok(sequence.is_done().then_some(Finish::Length))
    }

    /// Lets each sequence whose constraint has answered go on, or end.
    pub(super) fn collect_masks(&mut self) {
        for index in 0..self.running.len() {
            let sequence = &self.running[index];
            if sequence.state == State::Active
                && sequence.awaited.is_some()
                && let Some(outcome) = self.poll_constraint(index).transpose()
            {
                self.end(index, outcome);
            }
        }
    }

    /// Until when the next step waits for masks, if it does. A pipeline has other steps to run.
    pub(super) fn mask_deadline(&self) -> Option<Duration> {
        let going_on = self.running.iter().filter(|s| s.state == State::Active && !s.is_done());
        let deadline = going_on.filter_map(|sequence| sequence.awaited).max();
        deadline.filter(|&deadline| self.stages == 1 && self.now < deadline)
    }
}
