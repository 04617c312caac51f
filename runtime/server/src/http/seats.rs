//! Whose each connection is.
//!
//! A gateway's connection carries many tenants in turn, so it is a tenant's only from a request's
//! key to the end of its reply. Otherwise it is in the lobby, from which it may be closed to make
//! room for a newcomer.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use plimsoll_capacity::Hosting;
use tokio::sync::Notify;

use crate::room::{Claim, Refusal, Room, Shortage};

/// This many stay in the lobby however short memory is, so that a health check always gets in.
const ALWAYS_WELCOME: usize = 64;

/// The connections that no tenant answers for. Their memory is apart from the tenants'.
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
    most_bytes: usize,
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
        let most_bytes = room.idle_bytes;
        let queues = Queues { waiting: Default::default(), arrivals: 0, bytes: 0, most_bytes };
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

    /// Evicts until those that are left fit.
    fn settle(&mut self, newcomers: usize) {
        while self.bytes > self.most_bytes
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
        memory.admit(standing.bytes + Hosting::REQUEST_BYTES).map_err(Shortage::of_memory)?;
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
            if memory.cover(standing.bytes + Hosting::REQUEST_BYTES).is_err() {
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

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use plimsoll_capacity::{Bytes, Tokens};

    use super::*;

    const PLAIN: usize = Hosting::CONNECTION_BYTES;
    const TLS: usize = PLAIN + Hosting::TLS_BYTES;

    /// It has 160 MiB of request memory.
    fn room(has_keys: bool) -> (Room, Arc<Lobby>) {
        let hosting = Hosting::new(Some(Bytes(256 << 20)), Tokens(1_024), 1);
        let room = Room::new(hosting, 1_024, Hosting::CONNECTIONS, has_keys);
        let lobby = Lobby::new(&room, 64);
        (room, lobby)
    }

    #[test]
    fn idle_connections_stop_at_their_own_limit_and_take_nothing_from_a_tenant() {
        for (has_keys, share) in [(false, 160 << 20), (true, 80 << 20)] {
            let ((room, lobby), tenant) = (room(has_keys), Arc::from("a"));
            let idle: Vec<_> = (0..4_000).map(|_| lobby.seat(TLS)).collect();
            let open = idle.iter().filter(|seat| seat.evicted().now_or_never().is_none());
            assert_eq!(open.count(), 1_280);
            assert!(lobby.seat(TLS).occupy(&room, &tenant).is_ok());
            assert_eq!(room.memory.claim(&tenant).cover(share), Ok(()));
        }
    }

    #[test]
    fn a_tenants_new_connections_leave_a_quarter_for_its_running_replies() {
        for (bytes, most) in [(PLAIN, 1_920), (TLS, 808)] {
            let ((room, lobby), tenant) = (room(true), Arc::from("a"));
            let occupy = || lobby.seat(bytes).occupy(&room, &tenant).ok();
            let busy: Vec<_> = std::iter::from_fn(occupy).collect();
            assert_eq!(busy.len(), most);
            assert_eq!(room.memory.claim(&tenant).cover(20 << 20), Ok(()));
        }
    }
}
