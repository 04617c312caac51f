//! A streamed reply: its frames, their memory, and the silences between them.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::{HeaderName, header};
use axum::response::{IntoResponse, Response};
use tokio::task::coop::consume_budget;
use tokio::time::{Instant, timeout_at};

use super::{Events, Reply};
use crate::api::dialects::Dialect;
use crate::api::error::ApiError;
use crate::api::run::{CLAIM_STEP, Run};
use crate::room::{Claim, Shortage, charged};

/// After this much silence something is sent, so that proxies keep the connection open.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// Events that are ready go out together, in frames of about this many bytes at most.
const FRAME_BYTES: usize = 32 << 10;

/// The run has its first event, which may be a refusal.
pub(super) async fn respond(
    reply: Reply,
    dialect: Box<dyn Dialect>,
    mut run: Run,
) -> Result<Response, ApiError> {
    let first = run.advance().transpose();
    run.recorded().await;
    let first = first?;
    let mut stream = Stream {
        events: Events::new(&reply, dialect.filler_field()),
        growth: reply.state.room.memory.claim(&reply.tenant),
        held_at_first: dialect.held_bytes(),
        closed: false,
        reply,
        dialect,
        run,
    };
    let turn = stream.reply.turn(stream.held_at_first).await;
    turn.run(|| stream.dialect.open(&stream.reply, &mut stream.events));
    if let Some(index) = first {
        stream.write_choice(index).await;
    }
    let frames = futures_util::stream::unfold(stream, |mut stream| async {
        stream.next_frame().await.map(|frame| (Ok::<_, Infallible>(frame), stream))
    });
    let headers = [
        (header::CONTENT_TYPE, "text/event-stream"),
        (header::CACHE_CONTROL, "no-cache, no-transform"),
        (HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    Ok((headers, Body::from_stream(frames)).into_response())
}

struct Stream {
    reply: Reply,
    dialect: Box<dyn Dialect>,
    run: Run,
    events: Events,
    /// Covers what the dialect has come to hold, beyond what the job's claim covers.
    growth: Claim,
    held_at_first: usize,
    closed: bool,
}

impl Stream {
    async fn next_frame(&mut self) -> Option<Bytes> {
        // Tokens that a dialect holds back do not put this off.
        let deadline = Instant::now() + KEEP_ALIVE;
        while !self.closed && self.events.frame.len() < FRAME_BYTES {
            consume_budget().await;
            match self.run.advance() {
                Some(Ok(index)) => self.write_choice(index).await,
                Some(Err(error)) => self.fail(&error),
                None if self.run.is_finished() => {
                    let turn = self.reply.turn(self.dialect.repeated_bytes(None)).await;
                    turn.run(|| self.dialect.close(&self.reply, self.run.usage, &mut self.events));
                    self.closed = true;
                }
                None if !self.events.frame.is_empty() => break,
                None => {
                    if timeout_at(deadline, self.run.ready()).await.is_err() {
                        self.dialect.keep_alive(&mut self.events);
                    }
                }
            }
        }
        if self.events.frame.is_empty() {
            return None;
        }
        let mut claim = self.reply.state.room.memory.claim(&self.reply.tenant);
        if let Err(shortage) = claim.cover(self.events.frame.capacity()) {
            self.starve(shortage);
        }
        self.run.recorded().await;
        Some(charged(std::mem::take(&mut self.events.frame), claim))
    }

    async fn write_choice(&mut self, index: usize) {
        let part = self.run.take(index);
        let bytes =
            self.reply.text_bytes(index, &part) + self.dialect.repeated_bytes(Some((index, &part)));
        let (turn, so_far) = (self.reply.turn(bytes).await, self.run.usage);
        turn.run(|| self.dialect.part(&self.reply, index, part, so_far, &mut self.events));
        let grown = self.dialect.held_bytes().saturating_sub(self.held_at_first);
        if let Err(shortage) = self.growth.cover(grown.next_multiple_of(CLAIM_STEP)) {
            self.starve(shortage);
        }
    }

    fn starve(&mut self, shortage: Shortage) {
        let error = self.run.starve(shortage);
        self.events.frame = String::new();
        self.fail(&error);
    }

    fn fail(&mut self, error: &ApiError) {
        self.dialect.fail(&self.reply, error, &mut self.events);
        self.closed = true;
    }
}
