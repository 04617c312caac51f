//! Turns at work that takes memory and a thread for a moment: parsing, tokenizing and writing.
//!
//! Such work waits for no client, so its turn always comes, and nothing is refused here.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The most turns that one tenant has at once.
const MAX_AT_ONCE: usize = 8;
/// Work on fewer bytes is over sooner than another thread could be given it.
const TRIVIAL_BYTES: usize = 128 << 10;

/// Heavy work has a lane of its own, so that an ordinary request never waits behind it.
pub struct Workspace {
    light: Lane,
    heavy: Lane,
    at_once: usize,
    body_bytes: usize,
    tenants: Mutex<HashMap<Arc<str>, Allowance>>,
}

#[derive(Clone)]
struct Allowance {
    turns: Lane,
    /// As wide as the heavy lane, so that a tenant never has more than that ahead of another.
    heavy: Lane,
    bodies: Lane,
}

/// First come, first served. What is wider than the lane has all of it.
#[derive(Clone)]
struct Lane {
    free: Arc<Semaphore>,
    width: u32,
}

/// A place in some lanes, until it is dropped.
pub struct Turn(Vec<OwnedSemaphorePermit>);

impl Lane {
    fn new(width: usize) -> Lane {
        let width = u32::try_from(width).unwrap_or(u32::MAX);
        Lane { free: Arc::new(Semaphore::new(width as usize)), width }
    }

    async fn enter(&self, width: usize) -> OwnedSemaphorePermit {
        let width = width.min(self.width as usize) as u32;
        self.free.clone().acquire_many_owned(width).await.expect("nothing closes the semaphore")
    }
}

impl Workspace {
    /// `body_bytes` is what one tenant's bodies may take together.
    pub fn new(bytes: usize, body_bytes: usize) -> Workspace {
        Workspace {
            light: Lane::new(bytes / 3),
            heavy: Lane::new(bytes - bytes / 3),
            at_once: crate::model::cores().clamp(2, MAX_AT_ONCE),
            body_bytes,
            tenants: Mutex::default(),
        }
    }

    /// Waits until the tenant may send a body of this size.
    pub async fn body_turn(&self, tenant: &Arc<str>, bytes: usize) -> Turn {
        Turn(vec![self.allowance(tenant).bodies.enter(bytes).await])
    }

    /// Waits until the tenant may do work that takes this much memory.
    pub async fn turn(&self, tenant: &Arc<str>, bytes: usize) -> Turn {
        if bytes <= TRIVIAL_BYTES {
            return Turn(Vec::new());
        }
        let Allowance { turns, heavy, .. } = self.allowance(tenant);
        Turn(if bytes <= self.light.width as usize {
            vec![turns.enter(1).await, self.light.enter(bytes).await]
        } else {
            vec![heavy.enter(bytes).await, turns.enter(1).await, self.heavy.enter(bytes).await]
        })
    }

    fn allowance(&self, tenant: &Arc<str>) -> Allowance {
        let mut tenants = self.tenants.lock().unwrap_or_else(PoisonError::into_inner);
        let fresh = || Allowance {
            turns: Lane::new(self.at_once),
            heavy: Lane::new(self.heavy.width as usize),
            bodies: Lane::new(self.body_bytes),
        };
        tenants.entry(tenant.clone()).or_insert_with(fresh).clone()
    }
}

impl Turn {
    /// Does the work, while another thread serves the other connections.
    pub fn run<T>(self, work: impl FnOnce() -> T) -> T {
        if self.0.is_empty() { work() } else { tokio::task::block_in_place(work) }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Duration;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn heavy_work_takes_turns_by_tenant_and_holds_up_no_light_work() {
        let (workspace, [a, b]) = (Workspace::new(48 << 20, 0), ["a", "b"].map(Arc::from));
        let first = workspace.turn(&a, usize::MAX).await;
        let [mut second, mut other] = [&a, &b].map(|it| Box::pin(workspace.turn(it, 20 << 20)));
        assert!((&mut second).now_or_never().is_none() && (&mut other).now_or_never().is_none());
        assert!(workspace.turn(&a, 8 << 20).now_or_never().is_some());
        drop(first);
        assert!(second.now_or_never().is_none() && other.now_or_never().is_some());
    }

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn other_tasks_run_during_a_turn() {
        let task = tokio::spawn(async {
            let turn = Workspace::new(48 << 20, 0).turn(&"a".into(), TRIVIAL_BYTES + 1).await;
            let (send, receive) = mpsc::channel();
            tokio::spawn(async move { send.send(()) });
            turn.run(|| receive.recv_timeout(Duration::from_secs(120)))
        });
        assert_eq!(task.await.unwrap(), Ok(()));
    }
}
