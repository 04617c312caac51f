//! A histogram of times, whose latest ones can also be plotted.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use prometheus_client::metrics::histogram::Histogram;
use serde::Serialize;

pub struct Timing {
    histogram: Histogram,
    lap: Mutex<Lap>,
}

/// The times since the last lap, in seconds.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Lap {
    count: u64,
    sum: f64,
    most: f64,
}

impl Timing {
    pub(super) fn new(histogram: Histogram) -> Timing {
        Timing { histogram, lap: Mutex::default() }
    }

    pub fn observe(&self, time: Duration) {
        let seconds = time.as_secs_f64();
        self.histogram.observe(seconds);
        let mut lap = self.lap.lock().unwrap_or_else(PoisonError::into_inner);
        *lap = Lap { count: lap.count + 1, sum: lap.sum + seconds, most: lap.most.max(seconds) };
    }

    /// Starts the next lap.
    pub fn lap(&self) -> Lap {
        std::mem::take(&mut self.lap.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
