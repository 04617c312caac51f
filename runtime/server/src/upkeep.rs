//! Follows the keys, the certificates and the engine's health.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{io, thread};

use plimsoll_engine::Health;
use plimsoll_tenancy::Reload;
use tokio::signal::unix::{SignalKind, signal};

use crate::state::State;

/// A change is taken by the third look after it.
const INTERVAL: Duration = Duration::from_millis(200);

/// Files that are read again when they change, under the name that logs and metrics give them.
pub type Followed = Vec<(&'static str, Arc<dyn Reload>)>;

/// Starts the work. It ends with the runtime from which this is called.
pub fn start(state: Arc<State>, files: Followed) -> io::Result<()> {
    for (name, file) in files {
        follow(state.clone(), name, file)?;
    }
    tokio::spawn(report_health(state));
    Ok(())
}

/// Each has a thread, so that a certificate on a hung disk holds up no revocation.
fn follow(state: Arc<State>, name: &'static str, file: Arc<dyn Reload>) -> io::Result<()> {
    let (mut hangups, (notify, notices)) = (signal(SignalKind::hangup())?, mpsc::channel());
    tokio::spawn(async move { while hangups.recv().await.is_some() && notify.send(()).is_ok() {} });
    let is_stale = state.metrics.stale_files.get_or_create(&[("file", name)]).clone();
    let work = move || {
        while let notice @ (Ok(()) | Err(RecvTimeoutError::Timeout)) =
            notices.recv_timeout(INTERVAL)
        {
            let Some(outcome) = file.reload(notice.is_ok()) else { continue };
            is_stale.set(outcome.is_err().into());
            state.reloads.send_replace(());
            match outcome {
                Ok(()) => tracing::info!(file = name, "reloaded"),
                Err(error) => {
                    tracing::error!(file = name, %error, "not reloaded; the old one stays in force")
                }
            }
        }
    };
    thread::Builder::new().name("plimsoll-upkeep".into()).spawn(work).map(drop)
}

async fn report_health(state: Arc<State>) {
    let mut health = Health::Ready;
    loop {
        tokio::time::sleep(INTERVAL).await;
        if std::mem::replace(&mut health, state.engine.health()) != health {
            match health {
                Health::Ready => tracing::info!("the engine is ready again"),
                Health::Stopped => {}
                _ => tracing::error!("{health}"),
            }
        }
    }
}
