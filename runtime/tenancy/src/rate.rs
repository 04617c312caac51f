//! A limit on what is used in any minute. It has no clock: it is told the time, in whole seconds.
//!
//! A request's size is known only at its end. So it books what it may need, and then settles. What
//! does not fit in this minute is owed, and takes the room that later seconds free: a limit can be
//! passed for a while, and is kept in the long run.

const MINUTE: u64 = 60;

#[derive(Clone)]
pub struct Meter {
    limit: u64,
    now: u64,
    /// What each of the last minute's seconds holds, by the second's remainder, and their sum.
    seconds: [u64; MINUTE as usize],
    used: u64,
    owed: u64,
}

/// An amount that was taken in advance.
#[must_use]
pub struct Booking {
    second: u64,
    /// What fitted in that second, and what was owed instead.
    held: u64,
    owed: u64,
}

impl Default for Meter {
    fn default() -> Meter {
        Meter { limit: 1, now: 0, seconds: [0; _], used: 0, owed: 0 }
    }
}

impl Meter {
    /// What has been used counts against the new limit too.
    pub fn set_limit(&mut self, limit: u64) {
        self.limit = limit.max(1);
        self.pay();
    }

    /// The other methods act at the latest time that this was given.
    pub fn advance(&mut self, now: u64) {
        while self.now < now && self.used > 0 {
            self.now += 1;
            self.used -= std::mem::take(self.second(self.now));
            self.pay();
        }
        self.now = self.now.max(now);
    }

    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// A request of any size may begin while anything remains.
    pub fn remaining(&self) -> u64 {
        self.limit.saturating_sub(self.used)
    }

    /// Takes `amount`, or the whole limit if that is less. What does not fit is owed, so room that
    /// another booking gives back is not given out twice.
    pub fn book(&mut self, amount: u64) -> Booking {
        let (amount, held) = (amount.min(self.limit), amount.min(self.remaining()));
        self.owed += amount;
        self.pay();
        Booking { second: self.now, held, owed: amount - held }
    }

    /// Gives back what was not used of a booking, or takes what was used beyond it.
    pub fn settle(&mut self, Booking { second, held, owed }: Booking, used: u64) {
        let unused = (held + owed).saturating_sub(used);
        let mut refund = unused.min(owed);
        if self.now < second + MINUTE {
            refund = unused - self.release(second, unused - refund);
        }
        // What it owed is owed still, or has been paid lately.
        (self.owed, refund) = (self.owed.saturating_sub(refund), refund.saturating_sub(self.owed));
        for since in (self.now.saturating_sub(MINUTE - 1)..=self.now).rev() {
            refund -= self.release(since, refund);
        }
        self.owed += used.saturating_sub(held + owed);
        self.pay();
    }

    /// The seconds until anything remains, if no booking is settled meanwhile.
    pub fn wait(&self) -> u64 {
        self.seconds_until(|meter| meter.remaining() > 0)
    }

    /// The seconds until the whole limit does.
    pub fn reset(&self) -> u64 {
        self.seconds_until(|meter| meter.used == 0)
    }

    fn seconds_until(&self, holds: fn(&Meter) -> bool) -> u64 {
        // Each whole limit that is owed fills one more minute, just as this one is filled.
        let mut meter = Meter { owed: self.owed % self.limit, ..self.clone() };
        while !holds(&meter) {
            meter.advance(meter.now + 1);
        }
        meter.now - self.now + self.owed / self.limit * MINUTE
    }

    fn second(&mut self, second: u64) -> &mut u64 {
        &mut self.seconds[(second % MINUTE) as usize]
    }

    /// Frees up to `amount` of what a second holds, and says how much.
    fn release(&mut self, second: u64, amount: u64) -> u64 {
        let amount = amount.min(*self.second(second));
        *self.second(second) -= amount;
        self.used -= amount;
        amount
    }

    fn pay(&mut self) {
        let paid = self.owed.min(self.remaining());
        *self.second(self.now) += paid;
        self.used += paid;
        self.owed -= paid;
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    fn meter(limit: u64) -> Meter {
        let mut meter = Meter::default();
        meter.set_limit(limit);
        meter
    }

    fn spend(meter: &mut Meter, amount: u64) {
        let booking = meter.book(amount);
        meter.settle(booking, amount);
    }

    #[test]
    fn what_is_used_returns_a_minute_later_and_what_is_not_at_once() {
        let mut meter = meter(100);
        meter.advance(783);
        let booking = meter.book(500);
        assert_eq!((meter.remaining(), meter.wait()), (0, 60));
        meter.advance(800);
        meter.settle(booking, 30);
        spend(&mut meter, 70);
        assert_eq!((meter.remaining(), meter.wait(), meter.reset()), (0, 43, 60));
        meter.advance(843);
        assert_eq!((meter.remaining(), meter.wait(), meter.reset()), (30, 0, 17));
        meter.set_limit(50);
        assert_eq!((meter.remaining(), meter.wait()), (0, 17));
    }

    #[test]
    fn room_that_is_given_back_goes_first_to_bookings_that_did_not_fit() {
        let mut meter = meter(100);
        spend(&mut meter, 40);
        let (filler, large) = (meter.book(59), meter.book(70));
        meter.advance(5);
        meter.settle(filler, 0);
        assert_eq!(meter.remaining(), 0);
        meter.advance(9);
        meter.settle(large, 25);
        assert_eq!(meter.remaining(), 35);
    }

    #[test]
    fn within_a_minute_bookings_settled_in_any_order_leave_what_was_used() {
        let mut random = Rng::with_seed(3);
        for _ in 0..300 {
            let (mut meter, mut open, mut total) = (meter(100), Vec::new(), 0);
            for now in 0..MINUTE {
                meter.advance(now);
                if now < 30 && meter.remaining() > 0 {
                    open.push(meter.book(random.u64(..150)));
                }
                if !open.is_empty() && (now >= 30 || random.bool()) {
                    let used = random.u64(..9);
                    meter.settle(open.swap_remove(random.usize(..open.len())), used);
                    total += used;
                }
            }
            assert_eq!((open.len(), meter.used + meter.owed), (0, total));
        }
    }

    #[test]
    fn the_waits_that_it_gives_are_exact_whatever_is_owed() {
        let mut random = Rng::with_seed(1);
        for _ in 0..300 {
            let mut meter = meter(random.u64(1..50));
            for _ in 0..random.u64(1..9) {
                meter.advance(meter.now + random.u64(..40));
                spend(&mut meter, random.u64(..60));
            }
            for (seconds, least) in [(meter.wait(), 1), (meter.reset(), meter.limit)] {
                let mut later = meter.clone();
                let mut has_room = |wait| {
                    later.advance(meter.now + wait);
                    later.remaining() >= least
                };
                assert_eq!((0..).find(|&wait| has_room(wait)), Some(seconds));
            }
        }
    }

    /// What is served of requests that begin in each minute, under 50 attempts a second.
    fn flood(minutes: u64, booked: u64, used: impl Fn(&mut Rng) -> u64) -> Vec<u64> {
        let (mut meter, mut random) = (meter(LIMIT), Rng::with_seed(2));
        let (mut open, mut served) = (Vec::new(), vec![0; minutes as usize]);
        for now in 0..minutes * MINUTE {
            meter.advance(now);
            let ended = open.extract_if(.., |(end, _, _)| *end <= now);
            ended.for_each(|(_, booking, used)| meter.settle(booking, used));
            for _ in 0..50 {
                if meter.remaining() > 0 {
                    let used = used(&mut random);
                    served[(now / MINUTE) as usize] += used;
                    open.push((now + random.u64(1..10), meter.book(booked), used));
                }
            }
        }
        served
    }

    const LIMIT: u64 = 60_000;

    #[test]
    fn a_flood_is_served_within_a_tenth_of_its_limit() {
        let is_near = |served: u64| served.abs_diff(LIMIT) < LIMIT / 10;
        for least in [1_000, 500, 1] {
            let served = flood(10, 1_000, |random| random.u64(least..=1_000));
            assert!(served.iter().copied().all(is_near), "{served:?}");
        }
        // Replies that outgrow their bookings are paid for in the minutes that follow.
        let served = flood(60, 1_000, |random| random.u64(..8_000));
        assert!(served[0] > 2 * LIMIT && is_near(served.iter().sum::<u64>() / 60), "{served:?}");
    }
}
