//! One connection, and the clocks that a client must beat.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use prometheus_client::metrics::gauge::Gauge;
use tokio::io::AsyncWriteExt;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::Limits;
use super::body::Timed;
use super::progress::{Awaited, Observed, Paced, Progress, Socket};
use super::seats::Seat;

/// The most that a request's line and headers may take. More gets 431.
const MAX_HEAD_BYTES: usize = 64 << 10;
/// How often the clocks are read.
const TICK: Duration = Duration::from_secs(1);
/// How often a client's leaving is looked for, while bytes that it sent ahead hide that.
const QUICK_TICK: Duration = Duration::from_millis(50);
const TIMED_OUT: &[u8] =
    b"HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";

/// Without keys, even a silent connection is the one tenant's. This marks the requests of one that
/// is over the limit. It may still read the open routes.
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
    pub async fn serve(&self, stream: impl Socket, seat: &Arc<Seat>, surplus: bool) {
        let progress = Progress::new();
        let router = TowerToHyperService::new(self.router.clone());
        let service = service_fn(|request: Request<Incoming>| {
            let mut responding = progress.respond();
            let mut request = request.map(|body| Timed::new(body, self.limits.idle));
            request.extensions_mut().insert(seat.clone());
            if surplus {
                request.extensions_mut().insert(Surplus);
            }
            let response = router.call(request);
            Box::pin(async move {
                let mut response = response.await?;
                responding.in_flight = response.extensions_mut().remove();
                Ok::<_, Infallible>(response.map(|body| Paced { body, responding }))
            })
        });
        let stream = Observed { stream, progress: progress.clone(), seat: seat.clone() };
        let mut connection = http1::Builder::new()
            .header_read_timeout(None)
            .max_buf_size(MAX_HEAD_BYTES)
            .max_header_size(MAX_HEAD_BYTES)
            .keep_alive(!surplus)
            .serve_connection(TokioIo::new(stream), service);

        let (mut closing, mut is_closing) = (self.closing.clone(), false);
        let late = loop {
            let was_ahead = progress.clocks().is_ahead;
            let turn = poll_fn(|context| {
                progress.begin_turn();
                match Pin::new(&mut connection).poll(context) {
                    Poll::Ready(_) => Poll::Ready(true),
                    Poll::Pending if progress.clocks().is_ahead && !was_ahead => Poll::Ready(false),
                    Poll::Pending => Poll::Pending,
                }
            });
            let tick = if was_ahead { QUICK_TICK } else { TICK };
            tokio::select! {
                // Bytes that came while this thread was busy count before the clocks are read.
                biased;
                is_over = turn => if is_over { break None },
                _ = closing.changed(), if !is_closing => {
                    is_closing = true;
                    Pin::new(&mut connection).graceful_shutdown();
                }
                () = sleep(tick) => if let Some(late) = self.overdue(&progress) { break Some(late) },
            }
        };
        let mut stream = connection.into_parts().io.into_inner();
        let Some(late) = late else { return self.linger(stream).await };
        tracing::debug!(waiting_for = ?late, "a connection timed out");
        if late == Awaited::RestOfHead {
            let farewell = async { stream.write_all(TIMED_OUT).await.and(stream.shutdown().await) };
            _ = timeout(TICK, farewell).await;
        }
    }

    /// Keeps the last response in flight while its end is still in the kernel.
    async fn linger(&self, stream: Observed<impl Socket>) {
        let began = Instant::now();
        while !stream.has_sent_all() && began.elapsed() < self.limits.idle {
            sleep(TICK / 10).await;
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
