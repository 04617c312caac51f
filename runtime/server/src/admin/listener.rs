//! The admin address's connections: a few, each for one request. They take nothing of the tenants'.

use std::collections::VecDeque;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::http::Listening;

/// One more closes the oldest.
pub const CONNECTIONS: u32 = 16;
const LIFETIME: Duration = Duration::from_secs(10);
const MAX_HEAD_BYTES: usize = 16 << 10;

pub(super) async fn accept(listening: Listening, router: Router) {
    let mut open = VecDeque::<JoinHandle<_>>::new();
    loop {
        let (stream, tls) = (listening.accept().await, listening.acceptor());
        open.retain(|task| !task.is_finished());
        if open.len() >= CONNECTIONS as usize
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
            _ = oldest.await;
        }
        open.push_back(tokio::spawn(timeout(LIFETIME, secure(stream, tls, router.clone()))));
    }
}

trait Stream: AsyncRead + AsyncWrite + Unpin + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + 'static> Stream for T {}

async fn secure(stream: impl Stream, tls: Option<TlsAcceptor>, router: Router) {
    let Some(tls) = tls else { return serve(stream, router).await };
    if let Ok(stream) = tls.accept(stream).await {
        serve(stream, router).await;
    }
}

async fn serve(stream: impl Stream, router: Router) {
    let connection = http1::Builder::new()
        .header_read_timeout(None)
        .max_buf_size(MAX_HEAD_BYTES)
        .keep_alive(false)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(router));
    _ = connection.await;
}
