//! One connection, and the clocks that a client must beat.

use std::convert::Infallible;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use prometheus_client::metrics::gauge::Gauge;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::Limits;
use super::body::{Timed, holding};

/// The most that a request's line and headers may take. More gets 431.
const MAX_HEAD_BYTES: usize = 64 << 10;
/// How often the clocks are read.
const TICK: Duration = Duration::from_secs(1);
const TIMED_OUT: &[u8] =
    b"HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";

/// Marks the requests of a connection that is over the limit. It may still read the open routes.
#[derive(Clone, Copy)]
pub(super) struct Surplus;

/// What all connections share.
pub(super) struct Site {
    pub router: Router,
    pub limits: Limits,
    pub connections: Gauge,
    /// Changes when the server is about to exit.
    pub closing: watch::Receiver<()>,
}

impl Site {
    pub async fn serve(&self, stream: impl AsyncRead + AsyncWrite + Unpin, surplus: bool) {
        let progress = Progress::new();
        let router = TowerToHyperService::new(self.router.clone());
        let service = service_fn(|request: Request<Incoming>| {
            let responding = progress.respond();
            let mut request = request.map(|body| Timed::new(body, self.limits.idle));
            if surplus {
                request.extensions_mut().insert(Surplus);
            }
            let response = router.call(request);
            Box::pin(async { Ok::<_, Infallible>(holding(response.await?, responding)) })
        });
        let stream = TokioIo::new(Observed { stream, progress: progress.clone() });
        let mut connection = http1::Builder::new()
            .header_read_timeout(None)
            .max_buf_size(MAX_HEAD_BYTES)
            .keep_alive(!surplus)
            .serve_connection(stream, service);

        let (mut closing, mut is_closing) = (self.closing.clone(), false);
        let late = loop {
            tokio::select! {
                _ = &mut connection => return,
                _ = closing.changed(), if !is_closing => {
                    is_closing = true;
                    Pin::new(&mut connection).graceful_shutdown();
                }
                () = sleep(TICK) => if let Some(late) = self.overdue(&progress) { break late },
            }
        };
        tracing::debug!(waiting_for = ?late, "a connection timed out");
        if late == Awaited::RestOfHead {
            let mut stream = connection.into_parts().io.into_inner();
            let farewell = async { stream.write_all(TIMED_OUT).await.and(stream.shutdown().await) };
            _ = timeout(TICK, farewell).await;
        }
    }

    fn overdue(&self, progress: &Progress) -> Option<Awaited> {
        let Limits { header, idle, connections, .. } = self.limits;
        let is_crowded = self.connections.get() >= i64::from(connections);
        let clocks = progress.clocks();
        if clocks.unread_since.is_some_and(|since| since.elapsed() > idle) {
            return Some(Awaited::Reader);
        }
        let allowed = match clocks.awaited {
            Awaited::Reader => return None,
            _ if clocks.unread_since.is_some() => return None,
            // Idle connections give way when there is no room for busy ones.
            Awaited::NextRequest if !is_crowded => idle,
            Awaited::NextRequest => header.min(idle),
            Awaited::FirstRequest | Awaited::RestOfHead => header,
        };
        (clocks.since.elapsed() > allowed).then_some(clocks.awaited)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Awaited {
    FirstRequest,
    NextRequest,
    RestOfHead,
    /// A response is under way, and the client need only read it.
    Reader,
}

struct Clocks {
    awaited: Awaited,
    since: Instant,
    /// Since when the socket has had no room for what is to be sent.
    unread_since: Option<Instant>,
}

#[derive(Clone)]
struct Progress(Arc<Mutex<Clocks>>);

/// Lives from a request's head to the end of its response.
struct Responding(Progress);

impl Progress {
    fn new() -> Self {
        let clocks =
            Clocks { awaited: Awaited::FirstRequest, since: Instant::now(), unread_since: None };
        Self(Arc::new(Mutex::new(clocks)))
    }

    fn clocks(&self) -> MutexGuard<'_, Clocks> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn respond(&self) -> Responding {
        self.clocks().awaited = Awaited::Reader;
        Responding(self.clone())
    }

    fn received(&self) {
        let mut clocks = self.clocks();
        if matches!(clocks.awaited, Awaited::FirstRequest | Awaited::NextRequest) {
            (clocks.awaited, clocks.since) = (Awaited::RestOfHead, Instant::now());
        }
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
        let mut clocks = self.0.clocks();
        (clocks.awaited, clocks.since) = (Awaited::NextRequest, Instant::now());
    }
}

/// A stream that reports its progress.
struct Observed<S> {
    stream: S,
    progress: Progress,
}

impl<S: AsyncRead + Unpin> AsyncRead for Observed<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        self.progress.received();
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Observed<S> {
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
        self.progress.sending(poll)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let poll = Pin::new(&mut self.stream).poll_shutdown(cx);
        self.progress.sending(poll)
    }
}
