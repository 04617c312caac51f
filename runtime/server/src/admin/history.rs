//! The last minutes, sampled here so that a page has plots as soon as it opens.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use plimsoll_engine::Census;
use serde::Serialize;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::metrics::Lap;
use crate::state::State;

const INTERVAL: Duration = Duration::from_secs(2);
const SAMPLES: usize = 150;
const CENSUS_INTERVAL: Duration = Duration::from_millis(500);

pub(super) struct History {
    past: watch::Receiver<Past>,
    census: watch::Receiver<Arc<Census>>,
}

#[derive(Clone)]
pub(super) struct Past {
    pub samples: VecDeque<Sample>,
    /// When the count of canaries was last seen to rise.
    pub canary: Instant,
}

/// What happened in one interval.
#[derive(Clone, Serialize)]
pub(super) struct Sample {
    seconds: f64,
    prompt_tokens: u64,
    generated_tokens: u64,
    first_token: Lap,
    inter_token: Lap,
}

impl History {
    pub fn start(state: &Arc<State>) -> History {
        let past = watch::Sender::new(Past { samples: VecDeque::new(), canary: Instant::now() });
        let census = watch::Sender::default();
        let history = History { past: past.subscribe(), census: census.subscribe() };
        tokio::spawn(sample(state.clone(), past));
        tokio::spawn(count(state.clone(), census));
        history
    }

    pub fn past(&self) -> Past {
        self.past.borrow().clone()
    }

    /// The latest, so that no reader waits for a step.
    pub fn census(&self) -> Arc<Census> {
        self.census.borrow().clone()
    }
}

async fn sample(state: Arc<State>, past: watch::Sender<Past>) {
    let (mut then, mut before) = (Instant::now(), state.engine.stats());
    loop {
        sleep(INTERVAL).await;
        let (now, stats) = (Instant::now(), state.engine.stats());
        past.send_modify(|past| {
            if past.samples.len() == SAMPLES {
                past.samples.pop_front();
            }
            past.samples.push_back(Sample {
                seconds: (now - then).as_secs_f64(),
                prompt_tokens: stats.prompt_tokens - before.prompt_tokens,
                generated_tokens: stats.generated_tokens - before.generated_tokens,
                first_token: state.metrics.first_token.lap(),
                inter_token: state.metrics.inter_token.lap(),
            });
            if stats.canaries > before.canaries {
                past.canary = now;
            }
        });
        (then, before) = (now, stats);
    }
}

async fn count(state: Arc<State>, latest: watch::Sender<Arc<Census>>) {
    while let Some(census) = state.census().await {
        latest.send_replace(Arc::new(census));
        sleep(CENSUS_INTERVAL).await;
    }
    // A halted engine has ended every request, and keeps their pages.
    latest.send_modify(|census| {
        Arc::make_mut(census).tenants.values_mut().for_each(|it| (it.running, it.waiting) = (0, 0))
    });
}
