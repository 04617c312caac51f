//! Shares out one total, of bytes or of connections, among those who claim it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use plimsoll_capacity::Hosting;

/// An owner may hold half of what the others leave. So one alone gets half of the total, and
/// however much the others have taken, some is left for a newcomer.
pub struct Ledger {
    total: u64,
    /// With only one tenant, nothing is kept for another.
    is_shared: bool,
    books: Mutex<Books>,
}

#[derive(Default)]
struct Books {
    held: u64,
    by_owner: HashMap<Arc<str>, u64>,
}

/// Why a claim cannot grow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    /// It would be over this limit even in an empty ledger.
    TooLarge(u64),
    /// Its owner's other claims are what leaves no room, under this limit.
    Tenant(u64),
    /// Other owners' are.
    Server,
}

/// Part of an owner's share. Dropping it gives that back.
pub struct Claim {
    ledger: Arc<Ledger>,
    owner: Arc<str>,
    amount: u64,
}

impl Ledger {
    pub fn new(total: u64, is_shared: bool) -> Arc<Ledger> {
        Arc::new(Ledger { total, is_shared, books: Mutex::default() })
    }

    /// A claim on nothing yet.
    pub fn claim(self: &Arc<Ledger>, owner: &Arc<str>) -> Claim {
        Claim { ledger: self.clone(), owner: owner.clone(), amount: 0 }
    }

    pub fn total(&self) -> u64 {
        self.total
    }

    pub fn held(&self) -> u64 {
        self.books().held
    }

    pub fn held_by(&self, owner: &str) -> u64 {
        self.books().held_by(owner)
    }

    /// The most that one owner can hold.
    pub fn ceiling(&self) -> u64 {
        self.share(0)
    }

    fn share(&self, others: u64) -> u64 {
        let left = self.total - others;
        if self.is_shared { Hosting::ceiling(left) } else { left }
    }

    fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Books {
    fn held_by(&self, owner: &str) -> u64 {
        self.by_owner.get(owner).copied().unwrap_or(0)
    }
}

impl Claim {
    pub fn amount(&self) -> usize {
        self.amount as usize
    }

    /// Grows or shrinks to `amount`. Shrinking never fails, and a failure changes nothing.
    pub fn cover(&mut self, amount: usize) -> Result<(), Shortage> {
        self.resize(amount as u64, |share| share)
    }

    /// [`Claim::cover`] for work that has not begun. It leaves a quarter of the share, so that a
    /// tenant's queue cannot take what its running requests need in order to finish.
    pub fn admit(&mut self, amount: usize) -> Result<(), Shortage> {
        self.resize(amount as u64, Hosting::for_new_work)
    }

    fn resize(&mut self, amount: u64, usable: fn(u64) -> u64) -> Result<(), Shortage> {
        if amount == self.amount {
            return Ok(());
        }
        let (ledger, mut books) = (&self.ledger, self.ledger.books());
        let before = books.held_by(&self.owner);
        let (own, others) = ((before - self.amount).saturating_add(amount), books.held - before);
        let (ceiling, allowed) = (usable(ledger.ceiling()), usable(ledger.share(others)));
        if amount > self.amount && own > allowed {
            return Err(if amount > ceiling {
                Shortage::TooLarge(ceiling)
            } else if own > ceiling.min(others) {
                Shortage::Tenant(allowed)
            } else {
                Shortage::Server
            });
        }
        match own {
            0 => books.by_owner.remove(&self.owner),
            _ => books.by_owner.insert(self.owner.clone(), own),
        };
        (books.held, self.amount) = (others + own, amount);
        Ok(())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        _ = self.cover(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shortage_is_the_requests_or_the_tenants_or_the_servers() {
        let ledger = Ledger::new(160, true);
        let claim = |owner: &str, amount| {
            let mut claim = ledger.claim(&owner.into());
            claim.admit(amount).map(|()| claim)
        };
        assert_eq!(claim("a", 61).err(), Some(Shortage::TooLarge(60)));
        let mut running = claim("a", 60).unwrap();
        assert_eq!(claim("a", 1).err(), Some(Shortage::Tenant(60)));
        running.cover(80).unwrap();
        assert_eq!(claim("b", 31).err(), Some(Shortage::Server));
        assert_eq!(claim("b", 61).err(), Some(Shortage::TooLarge(60)));
        assert_eq!(claim("b", 30).map(|_| ledger.held()), Ok(110));
        assert_eq!(Ledger::new(160, false).claim(&"a".into()).cover(160), Ok(()));
    }

    #[test]
    fn claims_never_pass_a_ceiling_or_the_total_and_all_return() {
        let (mut random, ledger) = (fastrand::Rng::with_seed(1), Ledger::new(783, true));
        let owners = ["a", "b", "c", "d", "e"].map(Arc::from);
        let mut claims: Vec<_> = (0..17).map(|index| ledger.claim(&owners[index % 5])).collect();
        let mut refusals = 0;
        for _ in 0..9_999 {
            let (claim, wanted) = (&mut claims[random.usize(..17)], random.usize(..200));
            let before = claim.amount();
            let is_refused = claim.cover(wanted).is_err();
            assert_eq!(claim.amount(), if is_refused { before } else { wanted });
            assert!(!is_refused || wanted > before);
            refusals += usize::from(is_refused);
            let of = |owner: usize| claims.iter().skip(owner).step_by(5).map(|it| it.amount).sum();
            let held: [u64; 5] = std::array::from_fn(of);
            assert!(held.iter().all(|&own| own <= 392) && ledger.held() <= 783, "{held:?}");
            assert_eq!(ledger.held(), held.iter().sum::<u64>());
        }
        drop(claims);
        assert!(refusals > 999 && ledger.held() == 0 && ledger.books().by_owner.is_empty());
    }
}
