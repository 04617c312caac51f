//! Server-sent events, padded so that their sizes do not give away the tokens' lengths.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::{HeaderName, header};
use axum::response::{IntoResponse, Response};
use tokio::task::coop::consume_budget;

use super::object::Object;
use super::openai::{self, Extent};
use super::{Reply, workers_ai};
use crate::api::error::ApiError;
use crate::api::request::Dialect;
use crate::api::run::{Part, Run};
use crate::room::charged;

/// After this much silence a comment is sent, so that proxies keep the connection open.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// Events that are ready go out together, in frames of about this many bytes at most.
const FRAME_BYTES: usize = 32 << 10;

/// The part of an event that varies is padded to a multiple of this, which holds any ordinary
/// token. Each log-probability adds as much again.
const PADDING_BLOCK: usize = 192;

const FILLER: &[u8; 32] = b"abcdefghijklmnopqrstuvwxyz234567";

/// The run has its first event, which may be a refusal.
pub(super) async fn respond(reply: Reply, mut run: Run) -> Result<Response, ApiError> {
    let first = run.advance().transpose();
    run.recorded().await;
    let first = first?;
    let mut stream = Stream::new(reply, run);
    stream.open();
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
    run: Run,
    /// What each event starts with; `None` for Workers AI's own events.
    head: Option<Object>,
    /// The tool calls that each choice has sent.
    calls: Vec<usize>,
    frame: String,
    closed: bool,
    /// Filler that repeats would vanish if a proxy compressed the stream.
    noise: blake3::OutputReader,
}

impl Stream {
    fn new(reply: Reply, run: Run) -> Stream {
        let classic = matches!(reply.job.dialect, Dialect::WorkersAi { chat_schema: false, .. });
        Stream {
            head: (!classic).then(|| openai::head(&reply)),
            calls: vec![0; run.choice_count()],
            frame: String::new(),
            closed: false,
            noise: blake3::Hasher::new().update(reply.request_id.as_bytes()).finalize_xof(),
            reply,
            run,
        }
    }

    fn is_workers_ai(&self) -> bool {
        matches!(self.reply.job.dialect, Dialect::WorkersAi { .. })
    }

    fn open(&mut self) {
        if self.head.is_some() && self.reply.job.dialect != Dialect::Completion {
            for index in 0..self.run.choice_count() {
                self.write_part(index, &Part::default(), Extent::Opening);
            }
        }
    }

    async fn next_frame(&mut self) -> Option<Bytes> {
        while !self.closed && self.frame.len() < FRAME_BYTES {
            consume_budget().await;
            match self.run.advance() {
                Some(Ok(index)) => self.write_choice(index).await,
                Some(Err(error)) => self.close(Some(error)),
                None if self.run.is_finished() => self.close(None),
                None if !self.frame.is_empty() => break,
                None => {
                    if tokio::time::timeout(KEEP_ALIVE, self.run.ready()).await.is_err() {
                        self.frame.push_str(": keep-alive\n\n");
                    }
                }
            }
        }
        let mut claim = self.reply.state.room.memory.claim(&self.reply.tenant);
        if let Err(shortage) = claim.cover(self.frame.capacity()) {
            let error = self.run.starve(shortage);
            self.frame = String::new();
            self.close(Some(error));
        }
        self.run.recorded().await;
        (!self.frame.is_empty()).then(|| charged(std::mem::take(&mut self.frame), claim))
    }

    /// The reason for a choice's end comes in an event of its own.
    async fn write_choice(&mut self, index: usize) {
        let mut part = self.run.take(index);
        let reason = part.reason.take();
        if !part.is_empty() {
            let turn = self.reply.turn(index, &part).await;
            turn.run(|| self.write_part(index, &part, Extent::Following(self.calls[index])));
            self.calls[index] += part.delta.calls.len();
        }
        if reason.is_some() && self.head.is_some() {
            self.write_part(index, &Part { reason, ..Part::default() }, Extent::Following(0));
        }
    }

    fn write_part(&mut self, index: usize, part: &Part, extent: Extent) {
        let options = &self.reply.job.options;
        let mut event = match &self.head {
            Some(head) => head
                .clone()
                .with_list("choices", [openai::choice(&self.reply, index, part, extent)])
                .with_some("usage", options.stream_usage.then_some(())),
            None => workers_ai::event(part),
        };
        if options.stream_padding {
            let varying = event.size() - self.head.as_ref().map_or(0, Object::size);
            let scores = options.logprobs.map_or(0, |top| usize::from(top) + 1);
            let mut filler =
                vec![0; varying.next_multiple_of(PADDING_BLOCK * (1 + scores)) - varying];
            self.noise.fill(&mut filler);
            let filler: String =
                filler.iter().map(|byte| char::from(FILLER[usize::from(byte % 32)])).collect();
            event = event.with(if self.is_workers_ai() { "p" } else { "obfuscation" }, filler);
        }
        self.write(&event.end());
    }

    fn close(&mut self, error: Option<ApiError>) {
        let last = match (error, self.head.take()) {
            (Some(error), _) if self.is_workers_ai() => Some(error.cloudflare_body().to_string()),
            (Some(error), _) => Some(error.openai_body().to_string()),
            (None, None) => Some(workers_ai::bare(self.run.usage).with("response", "").end()),
            (None, Some(head)) => (self.reply.job.options.stream_usage || self.is_workers_ai())
                .then(|| {
                    head.with_list("choices", [])
                        .with_object("usage", openai::usage(self.run.usage))
                        .end()
                }),
        };
        last.as_deref().into_iter().chain(["[DONE]"]).for_each(|data| self.write(data));
        self.closed = true;
    }

    fn write(&mut self, data: &str) {
        self.frame.extend(["data: ", data, "\n\n"]);
    }
}
