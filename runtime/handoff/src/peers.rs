//! What a decode worker keeps for each prefill worker, so that one which is frozen takes nothing
//! from the others.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use plimsoll_engine::HoldId;
use tokio::sync::Semaphore;
use tokio::time::sleep;

/// The transfers that run at once from one worker; more wait their turn. This bounds their memory.
const PULLS: usize = 4;

/// The workers with which something is under way.
#[derive(Default)]
pub(crate) struct Peers(Mutex<HashMap<SocketAddr, Weak<Peer>>>);

pub(crate) struct Peer {
    pub address: SocketAddr,
    pub turns: Arc<Semaphore>,
    /// When it last answered, or else when it was first asked.
    heard: Mutex<Instant>,
    /// The holds that it is to be told to free; `None` while no task is telling it.
    unwanted: Mutex<Option<BTreeSet<HoldId>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Peers {
    pub fn at(&self, address: SocketAddr) -> Arc<Peer> {
        let mut all = lock(&self.0);
        all.get(&address).and_then(Weak::upgrade).unwrap_or_else(|| {
            let (turns, heard) = (Arc::new(Semaphore::new(PULLS)), Mutex::new(Instant::now()));
            let peer = Arc::new(Peer { address, turns, heard, unwanted: Mutex::default() });
            all.retain(|_, other| other.strong_count() > 0);
            all.insert(address, Arc::downgrade(&peer));
            peer
        })
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.0).values().all(|peer| peer.strong_count() == 0)
    }
}

impl Peer {
    pub fn hear(&self) {
        *lock(&self.heard) = Instant::now();
    }

    /// Waits until it has not answered for `time`.
    pub async fn silent_for(&self, time: Duration) {
        let left = || time.checked_sub(lock(&self.heard).elapsed());
        while let Some(left) = left() {
            sleep(left).await;
        }
    }

    /// Says whether a task must be started, to call [`Peer::take_unwanted`] until it gives `None`.
    pub fn add_unwanted(&self, hold: HoldId) -> bool {
        let mut unwanted = lock(&self.unwanted);
        let is_first = unwanted.is_none();
        unwanted.get_or_insert_default().insert(hold);
        is_first
    }

    pub fn take_unwanted(&self) -> Option<BTreeSet<HoldId>> {
        let mut unwanted = lock(&self.unwanted);
        unwanted.take_if(|holds| holds.is_empty());
        unwanted.as_mut().map(std::mem::take)
    }
}
