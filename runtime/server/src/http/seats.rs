//! Whose each connection is.
//!
//! A gateway's connection carries many tenants in turn, so it is a tenant's only from a request's
//! key to the end of its reply. Otherwise it is in the lobby, from which it may be closed to make
//! room for a newcomer.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::Notify;

use crate::room::{Claim, Refusal, Room, Shortage};

/// What a request's headers, its task and any error add to its connection.
const REQUEST_BYTES: usize = 12 << 10;
/// This many stay in the lobby however short memory is, so that a health check always gets in.
const ALWAYS_WELCOME: usize = 64;

/// The connections that no tenant answers for. Together they have one share of the memory.
pub(super) struct Lobby {
    /// Newcomers that are safe from each other while an idle connection could go instead.
    newcomers: usize,
    queues: Mutex<Queues>,
}

struct Queues {
    /// Those that have never shown a key and those that have, each in order of arrival.
    waiting: [BTreeMap<u64, Waiting>; 2],
    arrivals: u64,
    bytes: usize,
    claim: Claim,
}

struct Waiting {
    bytes: usize,
    eviction: Arc<Notify>,
}

/// One connection's standing.
pub(super) struct Seat {
    lobby: Arc<Lobby>,
    eviction: Arc<Notify>,
    standing: Mutex<Standing>,
}

struct Standing {
    bytes: usize,
    /// The requests with a key that it has carried.
    requests: u64,
    /// Its number in the lobby, or else its tenant's claims.
    number: Option<u64>,
    claims: Option<Claims>,
}

struct Claims {
    _connection: Claim,
    memory: Claim,
}

/// Returns the connection to the lobby when it is dropped, unless a later request has it.
pub(super) struct Occupied {
    seat: Arc<Seat>,
    request: u64,
}

impl Lobby {
    pub fn new(room: &Room, newcomers: u32) -> Arc<Lobby> {
        // No tenant's name is empty.
        let claim = room.memory.claim(&"".into());
        let queues = Queues { waiting: Default::default(), arrivals: 0, bytes: 0, claim };
        Arc::new(Lobby { newcomers: newcomers as usize, queues: Mutex::new(queues) })
    }

    /// Seats a new connection, which holds this much memory.
    pub fn seat(self: &Arc<Lobby>, bytes: usize) -> Arc<Seat> {
        let standing = Mutex::new(Standing { bytes, requests: 0, number: None, claims: None });
        let seat = Seat { lobby: self.clone(), eviction: Arc::default(), standing };
        seat.wait(&mut seat.standing());
        Arc::new(seat)
    }

    /// Has one connection closed.
    pub fn evict(&self) {
        self.queues().evict(self.newcomers);
    }

    fn queues(&self) -> MutexGuard<'_, Queues> {
        self.queues.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Queues {
    fn evict(&mut self, newcomers: usize) {
        let [strangers, known] = &mut self.waiting;
        let queue =
            if strangers.len() >= newcomers || known.is_empty() { strangers } else { known };
        if let Some((_, oldest)) = queue.pop_first() {
            oldest.eviction.notify_one();
            self.bytes -= oldest.bytes;
        }
    }

    /// Evicts until the ledger covers those that are left.
    fn settle(&mut self, newcomers: usize) {
        while self.claim.cover(self.bytes).is_err()
            && self.waiting.iter().map(BTreeMap::len).sum::<usize>() > ALWAYS_WELCOME
        {
            self.evict(newcomers.min(ALWAYS_WELCOME));
        }
    }
}

impl Standing {
    fn queue(&self) -> usize {
        usize::from(self.requests > 0)
    }
}

impl Seat {
    /// Waits until the connection must close.
    pub async fn evicted(&self) {
        self.eviction.notified().await;
    }

    /// Makes the connection this tenant's.
    pub fn occupy(self: &Arc<Seat>, room: &Room, tenant: &Arc<str>) -> Result<Occupied, Refusal> {
        let mut standing = self.standing();
        if standing.claims.take().is_some() {
            self.wait(&mut standing);
        }
        let (mut connection, mut memory) =
            (room.connections.claim(tenant), room.memory.claim(tenant));
        connection.cover(1).map_err(Shortage::of_connections)?;
        memory.cover(standing.bytes + REQUEST_BYTES).map_err(Shortage::of_memory)?;
        self.stop_waiting(&mut standing);
        standing.claims = Some(Claims { _connection: connection, memory });
        standing.requests += 1;
        Ok(Occupied { seat: self.clone(), request: standing.requests })
    }

    /// The connection's buffers have grown by this much.
    pub fn grow(&self, more: usize) {
        let standing = &mut *self.standing();
        standing.bytes += more;
        if let Some(Claims { memory, .. }) = &mut standing.claims {
            if memory.cover(standing.bytes + REQUEST_BYTES).is_err() {
                self.eviction.notify_one();
            }
        } else if let Some(number) = standing.number {
            let queues = &mut *self.lobby.queues();
            if let Some(waiting) = queues.waiting[standing.queue()].get_mut(&number) {
                (waiting.bytes, queues.bytes) = (standing.bytes, queues.bytes + more);
                queues.settle(self.lobby.newcomers);
            }
        }
    }

    fn wait(&self, standing: &mut Standing) {
        let queues = &mut *self.lobby.queues();
        let waiting = Waiting { bytes: standing.bytes, eviction: self.eviction.clone() };
        (queues.arrivals, queues.bytes) = (queues.arrivals + 1, queues.bytes + standing.bytes);
        queues.waiting[standing.queue()].insert(queues.arrivals, waiting);
        standing.number = Some(queues.arrivals);
        queues.settle(self.lobby.newcomers);
    }

    fn stop_waiting(&self, standing: &mut Standing) {
        let (queues, number) = (&mut *self.lobby.queues(), standing.number.take());
        if let Some(waiting) = number.and_then(|it| queues.waiting[standing.queue()].remove(&it)) {
            queues.bytes -= waiting.bytes;
            queues.settle(self.lobby.newcomers);
        }
    }

    fn standing(&self) -> MutexGuard<'_, Standing> {
        self.standing.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.stop_waiting(&mut self.standing());
    }
}

impl Drop for Occupied {
    fn drop(&mut self) {
        let mut standing = self.seat.standing();
        if standing.requests == self.request && standing.claims.take().is_some() {
            self.seat.wait(&mut standing);
        }
    }
}
