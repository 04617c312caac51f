//! Requests' bodies, and counts that last as long as something does.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::BoxError;
use axum::body::{Bytes, HttpBody};
use axum::extract::Request;
use axum::http::header;
use http_body_util::BodyExt;
use hyper::body::{Frame, Incoming, SizeHint};
use prometheus_client::metrics::gauge::Gauge;
use tokio::time::{Sleep, sleep, timeout};

use super::seats::Occupied;

/// How long the body of a refused request is read and thrown away.
const DISCARD_TIME: Duration = Duration::from_secs(1);

/// Adds one to a gauge for as long as it lives.
pub(super) struct Counted(Gauge);

impl Counted {
    pub fn new(gauge: &Gauge) -> Self {
        gauge.inc();
        Self(gauge.clone())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.dec();
    }
}

/// A response's extension. Its connection keeps it until the last byte has left or been abandoned.
#[derive(Clone)]
pub(super) struct InFlight {
    pub _held: Arc<(Counted, Option<Occupied>)>,
}

/// Many clients read no reply until they have sent everything, and would see only a reset if the
/// connection closed under them.
pub(super) async fn discard(request: Request) {
    if !request.headers().contains_key(header::EXPECT) {
        let mut body = request.into_body();
        _ = timeout(DISCARD_TIME, async { while let Some(Ok(_)) = body.frame().await {} }).await;
    }
}

/// A request's body, which fails unless all of it arrives in time.
pub(super) struct Timed {
    body: Incoming,
    deadline: Pin<Box<Sleep>>,
}

impl Timed {
    pub fn new(body: Incoming, allowed: Duration) -> Self {
        Self { body, deadline: Box::pin(sleep(allowed)) }
    }
}

impl HttpBody for Timed {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(context) {
            return Poll::Ready(frame.map(|frame| Ok(frame?)));
        }
        ready!(self.deadline.as_mut().poll(context));
        Poll::Ready(Some(Err("it took longer than the server allows".into())))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
