//! The thread that follows the keys, the certificates and the audit log.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{io, thread};

use plimsoll_engine::Health;
use plimsoll_tenancy::Reload;
use tokio::signal::unix::{SignalKind, signal};

use crate::state::State;

/// A change is taken on the second look that sees it, so within twice this time.
const INTERVAL: Duration = Duration::from_millis(500);

/// Files that are read again when they change, under the name that logs and metrics give them.
pub type Followed = Vec<(&'static str, Arc<dyn Reload>)>;

/// Starts the thread. It ends with the runtime from which this is called.
pub fn start(state: Arc<State>, files: Followed) -> io::Result<()> {
    let (mut hangups, (notify, notices)) = (signal(SignalKind::hangup())?, mpsc::channel());
    tokio::spawn(async move { while hangups.recv().await.is_some() && notify.send(()).is_ok() {} });
    for (name, _) in &files {
        _ = state.metrics.stale_files.get_or_create(&[("file", name)]);
    }

    let mut health = Health::Ready;
    let work = move || {
        while let notice @ (Ok(()) | Err(RecvTimeoutError::Timeout)) =
            notices.recv_timeout(INTERVAL)
        {
            for (name, file) in &files {
                reload(&state, name, file.as_ref(), notice.is_ok());
            }
            if let Some(log) = &state.guards.audit {
                log.maintain();
            }
            if std::mem::replace(&mut health, state.engine.health()) != health {
                match health {
                    Health::Ready => tracing::info!("the engine is ready again"),
                    Health::Stopped => {}
                    _ => tracing::error!("{health}"),
                }
            }
        }
    };
    thread::Builder::new().name("plimsoll-upkeep".into()).spawn(work).map(drop)
}

fn reload(state: &State, name: &'static str, file: &dyn Reload, forced: bool) {
    let Some(outcome) = file.reload(forced) else { return };
    state.metrics.stale_files.get_or_create(&[("file", name)]).set(outcome.is_err().into());
    match outcome {
        Ok(()) => tracing::info!(file = name, "reloaded"),
        Err(error) => {
            tracing::error!(file = name, %error, "not reloaded; the old one stays in force")
        }
    }
}
