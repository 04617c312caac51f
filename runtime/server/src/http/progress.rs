//! How far a connection has got, as its socket and its responses report it.

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use axum::body::{Body, Bytes, HttpBody};
use hyper::body::{Frame, SizeHint};
use plimsoll_tenancy::process;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::server::TlsStream;

use super::body::InFlight;
use super::seats::Seat;

/// What a response may produce before the other connections get the thread.
const TURN_BYTES: usize = 16 << 10;
/// Hyper doubles its buffer whenever a read fills it, so reads stay under its first size.
const READ_BYTES: usize = 8_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Awaited {
    FirstRequest,
    NextRequest,
    RestOfHead,
    /// A response is under way, and the client need only read it.
    Reader,
}

pub(super) struct Clocks {
    pub awaited: Awaited,
    pub since: Instant,
    /// Since when the socket has had no room for what is to be sent.
    pub unread_since: Option<Instant>,
    /// Whether bytes are waiting in the socket while a response is under way.
    pub is_ahead: bool,
    /// Of the request's head so far, and of the longest, for which the buffer has grown.
    head_bytes: usize,
    longest_head: usize,
    /// What responses have produced since the task last woke.
    turn_bytes: usize,
    /// Of a response that has ended, until its last byte has left this host.
    leaving: Option<InFlight>,
}

#[derive(Clone)]
pub(super) struct Progress(Arc<Mutex<Clocks>>);

/// Lives from a request's head to the end of its response.
pub(super) struct Responding {
    progress: Progress,
    pub in_flight: Option<InFlight>,
}

impl Progress {
    pub fn new() -> Self {
        let clocks = Clocks {
            awaited: Awaited::FirstRequest,
            since: Instant::now(),
            unread_since: None,
            is_ahead: false,
            head_bytes: 0,
            longest_head: READ_BYTES,
            turn_bytes: 0,
            leaving: None,
        };
        Self(Arc::new(Mutex::new(clocks)))
    }

    pub fn clocks(&self) -> MutexGuard<'_, Clocks> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn begin_turn(&self) {
        self.clocks().turn_bytes = 0;
    }

    pub fn respond(&self) -> Responding {
        self.clocks().awaited = Awaited::Reader;
        Responding { progress: self.clone(), in_flight: None }
    }

    /// Gives the bytes by which this head is now longer than any before it.
    fn received(&self, bytes: usize) -> usize {
        let mut clocks = self.clocks();
        if matches!(clocks.awaited, Awaited::FirstRequest | Awaited::NextRequest) {
            (clocks.awaited, clocks.since) = (Awaited::RestOfHead, Instant::now());
            clocks.head_bytes = 0;
        }
        if clocks.awaited == Awaited::RestOfHead {
            clocks.head_bytes += bytes;
        }
        let growth = clocks.head_bytes.saturating_sub(clocks.longest_head);
        clocks.longest_head += growth;
        growth
    }

    fn sending<T>(&self, poll: Poll<T>) -> Poll<T> {
        let mut clocks = self.clocks();
        if poll.is_pending() {
            clocks.unread_since.get_or_insert_with(Instant::now);
        } else if clocks.unread_since.take().is_some() {
            clocks.since = Instant::now();
        }
        poll
    }
}

impl Drop for Responding {
    fn drop(&mut self) {
        let mut clocks = self.progress.clocks();
        (clocks.awaited, clocks.since) = (Awaited::NextRequest, Instant::now());
        clocks.leaving = self.in_flight.take().or(clocks.leaving.take());
    }
}

/// A connection, with or without TLS.
pub(super) trait Socket: AsyncRead + AsyncWrite + Unpin {
    fn tcp(&self) -> &TcpStream;
}

impl Socket for TcpStream {
    fn tcp(&self) -> &TcpStream {
        self
    }
}

impl Socket for TlsStream<TcpStream> {
    fn tcp(&self) -> &TcpStream {
        self.get_ref().0
    }
}

/// A stream that reports its progress.
pub(super) struct Observed<S> {
    pub stream: S,
    pub progress: Progress,
    pub seat: Arc<Seat>,
}

impl<S: Socket> Observed<S> {
    /// Whether the client has gone while its response is under way. Hyper stops reading, and so
    /// would miss that, once anything has followed the request or while its body is not wanted.
    fn is_deserted(&self, cx: &mut Context<'_>) -> bool {
        let (mut clocks, tcp) = (self.progress.clocks(), self.stream.tcp());
        let is_responding = clocks.awaited == Awaited::Reader;
        clocks.is_ahead =
            is_responding && tcp.poll_peek(cx, &mut ReadBuf::new(&mut [0])).is_ready();
        clocks.is_ahead && process::has_peer_left(tcp)
    }

    /// Whether the last response has left this host, or never will. Ask only after a flush.
    pub fn has_sent_all(&self) -> bool {
        let (mut clocks, tcp) = (self.progress.clocks(), self.stream.tcp());
        clocks.leaving.take_if(|_| !process::has_unsent_bytes(tcp) || tcp.peer_addr().is_err());
        clocks.leaving.is_none()
    }
}

impl<S: Socket> AsyncRead for Observed<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut part =
            ReadBuf::new(buffer.initialize_unfilled_to(READ_BYTES.min(buffer.remaining())));
        ready!(Pin::new(&mut self.stream).poll_read(cx, &mut part))?;
        let bytes = part.filled().len();
        buffer.advance(bytes);
        match self.progress.received(bytes) {
            0 => {}
            // The buffer doubles as it grows.
            growth => self.seat.grow(2 * growth),
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: Socket> AsyncWrite for Observed<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let poll = Pin::new(&mut self.stream).poll_write_vectored(cx, slices);
        self.progress.sending(poll)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let poll = Pin::new(&mut self.stream).poll_flush(cx);
        // Hyper flushes at every turn in which its own buffer is empty.
        if poll.is_ready() {
            self.has_sent_all();
            if self.is_deserted(cx) {
                return Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into()));
            }
        }
        self.progress.sending(poll)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let poll = Pin::new(&mut self.stream).poll_shutdown(cx);
        self.progress.sending(poll)
    }
}

/// A response's body that takes turns. A stream with a backlog and a quick reader never has to
/// wait, and would keep the thread from every other tenant and from health checks.
pub(super) struct Paced {
    pub body: Body,
    pub responding: Responding,
}

impl HttpBody for Paced {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        if self.responding.progress.clocks().turn_bytes >= TURN_BYTES {
            // This schedules a wake-up for after the runtime has looked at its other sockets.
            ready!(pin!(tokio::task::yield_now()).poll(cx));
        }
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        let data = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref());
        self.responding.progress.clocks().turn_bytes += data.map_or(0, Bytes::len);
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::future::poll_fn;

    use super::*;

    #[tokio::test]
    async fn a_response_that_is_always_ready_stops_at_the_end_of_each_turn() {
        let frames = futures_util::stream::repeat(Ok::<_, Infallible>(vec![0; TURN_BYTES / 4]));
        let progress = Progress::new();
        let mut paced = Paced { body: Body::from_stream(frames), responding: progress.respond() };
        for _ in 0..2 {
            progress.begin_turn();
            let ready = poll_fn(|cx| {
                Poll::Ready(
                    (0..17).filter(|_| Pin::new(&mut paced).poll_frame(cx).is_ready()).count(),
                )
            });
            assert_eq!(ready.await, 4);
        }
    }
}
