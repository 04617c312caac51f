//! Follows the keys and the certificates.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{io, thread};

use plimsoll_tenancy::Reload;
use plimsoll_tenancy::audit::Note;
use tokio::signal::unix::{SignalKind, signal};

use crate::journal::Journal;
use crate::state::State;

/// A change is taken by the third look after it.
const INTERVAL: Duration = Duration::from_millis(200);

/// Files that are read again when they change, under the name that logs and metrics give them.
type File = (&'static str, Arc<dyn Reload>);
pub type Followed = Vec<File>;

pub const KEYS: &str = "keys";
pub const ADMIN_KEYS: &str = "admin_keys";
pub const TLS: &str = "tls";
pub const HANDOFF: &str = "handoff";
pub const NAMES: [&str; 4] = [KEYS, ADMIN_KEYS, TLS, HANDOFF];

/// Starts the work. It ends with the runtime from which this is called.
pub fn start(state: &Arc<State>, journal: &Arc<Journal>, files: Followed) -> io::Result<()> {
    files.into_iter().try_for_each(|file| follow(state.clone(), journal.clone(), file))
}

/// Each has a thread, so that a certificate on a hung disk holds up no revocation.
fn follow(state: Arc<State>, journal: Arc<Journal>, (name, file): File) -> io::Result<()> {
    let (mut hangups, (notify, notices)) = (signal(SignalKind::hangup())?, mpsc::channel());
    tokio::spawn(async move { while hangups.recv().await.is_some() && notify.send(()).is_ok() {} });
    let is_stale = state.metrics.stale_files.get_or_create(&[("file", name)]).clone();
    let work = move || {
        while let notice @ (Ok(()) | Err(RecvTimeoutError::Timeout)) =
            notices.recv_timeout(INTERVAL)
        {
            let Some(outcome) = file.reload(notice.is_ok()) else { continue };
            is_stale.set(outcome.is_err().into());
            match outcome {
                _ if name != KEYS => {}
                Ok(()) => journal.look_at_keys(),
                Err(_) => journal.note(&Note::KeysRefused),
            }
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
