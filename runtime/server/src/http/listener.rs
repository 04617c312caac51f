//! Accepts connections until a signal, and then drains them.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use plimsoll_capacity::Hosting;
use plimsoll_tenancy::{Watched, process};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;

use super::body::Counted;
use super::connection::Site;
use super::seats::Lobby;
use crate::state::State;

const BACKLOG: u32 = 4_096;
/// How long the last errors, and the last words to prefill workers, may take after a drain.
const FAREWELL: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(20);
/// What TLS may hold of a reply that the client has not read.
const TLS_UNSENT_BYTES: usize = 16 << 10;

/// What clients may take.
#[derive(Clone, Copy)]
pub struct Limits {
    pub connections: u32,
    /// Places beyond that limit, so that a newcomer can always show a key or read the open routes.
    pub surplus: u32,
    /// For a TLS handshake, and for a request's line and headers.
    pub header: Duration,
    /// Between requests, for a request's body, and for a client that reads nothing.
    pub idle: Duration,
    pub drain: Duration,
}

/// An address that is taken, but refuses connections until [`Listener::serve`].
pub struct Listener {
    socket: TcpSocket,
    tls: Option<Arc<Watched<ServerConfig>>>,
}

/// An address that takes connections.
pub struct Listening {
    listener: TcpListener,
    tls: Option<Arc<Watched<ServerConfig>>>,
    pub url: String,
}

impl Listening {
    pub async fn accept(&self) -> TcpStream {
        loop {
            match self.listener.accept().await {
                Ok((stream, _)) => return stream,
                Err(error) => tracing::warn!(%error, "a connection could not be accepted"),
            }
            sleep(POLL * 5).await;
        }
    }

    /// With the certificate in force, if there is one.
    pub fn acceptor(&self) -> Option<TlsAcceptor> {
        self.tls.as_ref().map(|tls| tls.current().into())
    }
}

impl Listener {
    /// A wrong address fails here, before the wait for the weights.
    pub fn bind(address: SocketAddr, tls: Option<Arc<Watched<ServerConfig>>>) -> Result<Self> {
        let bind = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address).map(|()| socket)
        };
        let socket = bind().with_context(|| format!("cannot listen on {address}"))?;
        Ok(Self { socket, tls })
    }

    pub fn port(&self) -> Result<u16> {
        Ok(self.socket.local_addr()?.port())
    }

    pub fn listen(self) -> Result<Listening> {
        let Self { socket, tls } = self;
        let address = socket.local_addr()?;
        let listener =
            socket.listen(BACKLOG).with_context(|| format!("cannot listen on {address}"))?;
        let scheme = if tls.is_some() { "https" } else { "http" };
        Ok(Listening { listener, tls, url: format!("{scheme}://{address}") })
    }

    /// Serves until SIGTERM or SIGINT, and until running requests' replies have left. A second
    /// signal, or the drain's time limit, ends them with an error.
    pub async fn serve(self, state: Arc<State>, limits: Limits) -> Result<()> {
        let mut signals = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let mut stop_signal = async || {
            tokio::select! { _ = signals.0.recv() => {}, _ = signals.1.recv() => {} }
        };
        if let Err(error) = process::probe_silent_peers(&self.socket, limits.idle) {
            tracing::warn!(%error, "clients whose hosts vanish will be noticed late");
        }
        let listening = self.listen()?;
        tracing::info!("listening on {}", listening.url);

        let (close, closing) = watch::channel(());
        let connections = state.metrics.connections.clone();
        let site = Site { router: super::router(state.clone()), limits, connections, closing };
        let accepting = tokio::spawn(accept(listening, Arc::new(site), state.clone()));

        stop_signal().await;
        state.drain();
        let metrics = &state.metrics;
        tracing::info!(requests = metrics.in_flight.get(), "draining");
        let is_idle = || metrics.in_flight.get() == 0 && state.engine.stats().held == 0;
        tokio::select! {
            _ = timeout(limits.drain, until(is_idle)) => {}
            () = stop_signal() => {}
        }
        if !is_idle() {
            tracing::warn!(requests = metrics.in_flight.get(), "ending unfinished requests");
        }
        accepting.abort();
        state.engine.stop();
        close.send_replace(());
        let is_quiet = || metrics.connections.get() == 0 && state.split.is_quiet();
        _ = timeout(FAREWELL, until(is_quiet)).await;
        Ok(())
    }
}

async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        sleep(POLL).await;
    }
}

async fn accept(listening: Listening, site: Arc<Site>, state: Arc<State>) {
    let Limits { connections, surplus, header, .. } = site.limits;
    let sockets = Arc::new(Semaphore::new(connections as usize + surplus as usize));
    let lobby = Lobby::new(&state.room, surplus);
    let bytes =
        Hosting::CONNECTION_BYTES + if listening.tls.is_some() { Hosting::TLS_BYTES } else { 0 };
    loop {
        let stream = listening.accept().await;
        // Tenants cannot have the surplus, so the lobby has a socket to give up.
        if sockets.available_permits() == 0 {
            lobby.evict();
        }
        let socket = sockets.clone().acquire_owned().await;
        _ = stream.set_nodelay(true);
        let is_surplus =
            state.guards.keys.is_none() && site.connections.get() >= connections.into();
        let (counted, seat) = (Counted::new(&site.connections), lobby.seat(bytes));
        let (site, tls) = (site.clone(), listening.acceptor());
        tokio::spawn(async move {
            let _held = (counted, socket);
            let serve = async {
                let Some(tls) = tls else {
                    return Box::pin(site.serve(stream, &seat, is_surplus)).await;
                };
                let accept =
                    tls.accept_with(stream, |it| it.set_buffer_limit(Some(TLS_UNSENT_BYTES)));
                match timeout(header, accept).await {
                    Ok(Ok(stream)) => Box::pin(site.serve(stream, &seat, is_surplus)).await,
                    // The error can quote what the client sent.
                    _ => tracing::debug!("a TLS handshake failed"),
                }
            };
            tokio::select! {
                biased;
                () = seat.evicted() => tracing::debug!("a connection was closed to make room"),
                () = serve => {}
            }
        });
        // It is read before a flood behind it can push it out.
        tokio::task::yield_now().await;
    }
}
