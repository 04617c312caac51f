//! The operator's address: each tenant's metrics, and the status page. It changes nothing, and is
//! given only names and counts.

mod access;
mod history;
mod listener;
mod status;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use axum::extract::State as Shared;
use axum::http::{HeaderMap, HeaderName, header};
use axum::middleware::{from_fn_with_state, map_response};
use axum::response::Response;
use axum::routing::get;
use axum::{Json, Router};
use plimsoll_tenancy::Watched;
use plimsoll_tenancy::keys::Keys;
use tokio_rustls::rustls::ServerConfig;

use crate::commands::flags;
use crate::http::{self, Listener};
use crate::metrics::{self, Row};
use crate::state::State;
use history::History;
pub use listener::CONNECTIONS;

/// The page's path, type and text, and those of what it loads.
const FILES: [(&str, &str, &str); 4] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/page.css", "text/css; charset=utf-8", include_str!("page/page.css")),
    ("/page.js", "text/javascript; charset=utf-8", include_str!("page/page.js")),
    ("/draw.js", "text/javascript; charset=utf-8", include_str!("page/draw.js")),
];

const HEADERS: [(HeaderName, &str); 3] = [
    (header::CONTENT_SECURITY_POLICY, "default-src 'self'; img-src data:; frame-ancestors 'none'"),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::CACHE_CONTROL, "no-store"),
];

#[derive(clap::Args)]
#[command(next_help_heading = "Admin")]
#[group(id = "admin")]
pub struct Flags {
    /// Serve the status page and each tenant's metrics on this address too
    #[arg(long, value_name = "HOST:PORT", value_parser = flags::address)]
    admin_listen: Option<SocketAddr>,
    /// The keys for that address, in the form of --keys; needed beyond loopback
    #[arg(long, value_name = "FILE", requires = "admin_listen")]
    admin_keys: Option<PathBuf>,
}

/// An address that is taken, before there is anything to show.
pub struct Prepared {
    listener: Listener,
    pub keys: Option<Arc<Watched<Keys>>>,
}

struct Admin {
    state: Arc<State>,
    keys: Option<Arc<Watched<Keys>>>,
    worker: String,
    history: History,
}

impl Flags {
    pub fn prepare(&self, tls: Option<Arc<Watched<ServerConfig>>>) -> Result<Option<Prepared>> {
        let Some(address) = self.admin_listen else { return Ok(None) };
        ensure!(
            address.ip().to_canonical().is_loopback() || self.admin_keys.is_some(),
            "--admin-listen {address} is not a loopback address: give --admin-keys FILE"
        );
        let keys = flags::keys(self.admin_keys.as_deref())?;
        Ok(Some(Prepared { listener: Listener::bind(address, tls)?, keys }))
    }
}

impl Prepared {
    /// Serves until the runtime from which this is called ends, so through a drain too.
    pub fn start(self, state: Arc<State>, worker: String) -> Result<()> {
        let listening = self.listener.listen()?;
        tracing::info!("the status page is at {}", listening.url);
        let history = History::start(&state);
        let admin = Admin { state, keys: self.keys, worker, history };
        tokio::spawn(listener::accept(listening, router(Arc::new(admin))));
        Ok(())
    }
}

impl Admin {
    fn tenants(&self) -> Vec<Row> {
        metrics::rows(&self.state, &self.history.census())
    }
}

fn router(admin: Arc<Admin>) -> Router {
    let scrape = async |Shared(admin): Shared<Arc<Admin>>, headers: HeaderMap| {
        http::scraped(&admin.state, &admin.tenants(), &headers)
    };
    let status = async |Shared(admin): Shared<Arc<Admin>>| Json(status::of(&admin));
    let mut router =
        Router::new().route("/metrics", get(scrape)).route("/status.json", get(status));
    for (path, kind, text) in FILES {
        router = router.route(path, get(([(header::CONTENT_TYPE, kind)], text)));
    }
    router
        .layer(from_fn_with_state(admin.clone(), access::pass))
        .layer(map_response(async |response: Response| (HEADERS, response)))
        .with_state(admin)
}
