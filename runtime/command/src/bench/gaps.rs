//! The gaps between a light tenant's tokens while another tenant does something costly.

use std::fmt;
use std::sync::mpsc;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use plimsoll_engine::{Event, Tenant};
use serde::Serialize;

use super::load::Load;
use super::row::Row;

const LONG_PROMPT: u32 = 8_000;

/// Seconds between tokens.
#[derive(Serialize)]
struct Spread {
    median: f64,
    p99: f64,
}

#[derive(Serialize)]
pub struct Gaps {
    /// What the other tenant did.
    beside: String,
    tokens: usize,
    /// The same number of tokens on an idle engine.
    alone: Spread,
    contended: Spread,
    /// The part of its own speed that the other tenant kept, if that was measured.
    speed_kept: Option<f64>,
}

fn spread(arrivals: &[Instant]) -> Spread {
    let mut gaps: Vec<_> = arrivals.windows(2).map(|two| (two[1] - two[0]).as_secs_f64()).collect();
    gaps.sort_by(f64::total_cmp);
    Spread { median: gaps[gaps.len() / 2], p99: gaps[gaps.len() * 99 / 100] }
}

/// When each of a stream's tokens came. It stops once `meanwhile` has, if there is one.
fn stream(
    load: &mut Load,
    tokens: u32,
    meanwhile: Option<impl FnOnce(&mut Load) -> Result<()>>,
) -> Result<Vec<Instant>> {
    let (engine, (sender, arrivals)) = (load.engine, mpsc::channel());
    let request = load.request(1, tokens);
    let admitted = engine.admit(&Tenant::named("light"), vec![request])?;
    let running = engine.submit(admitted, move |_, event| {
        !matches!(event, Event::Token(_)) || sender.send(Instant::now()).is_ok()
    });
    let first = arrivals.recv().context("the light tenant got no token")?;
    if let Some(meanwhile) = meanwhile {
        meanwhile(load)?;
        running.cancel(0);
    }
    Ok([first].into_iter().chain(arrivals).collect())
}

impl Gaps {
    /// Streams while `meanwhile` runs, and then as long again alone.
    pub fn measure(
        load: &mut Load,
        beside: String,
        meanwhile: impl FnOnce(&mut Load) -> Result<()>,
    ) -> Result<Gaps> {
        let window = load.engine.window(&Tenant::named("light")) as u32;
        let contended = stream(load, window - 1, Some(meanwhile))?;
        let tokens = contended.len();
        ensure!(tokens > 1, "the light tenant got no second token beside {beside}");
        let alone = stream(load, tokens as u32, None::<fn(&mut Load) -> Result<()>>)?;
        ensure!(alone.len() == tokens, "the light tenant's stream ended early");
        let (alone, contended) = (spread(&alone), spread(&contended));
        Ok(Gaps { beside, tokens, alone, contended, speed_kept: None })
    }

    pub fn beside_a_long_prompt(load: &mut Load) -> Result<Gaps> {
        let heavy = Tenant::named("heavy");
        let length = Row::new(1, LONG_PROMPT, 0).within(load.engine.window(&heavy)).prompt;
        let prefill = |load: &mut Load| {
            let (request, began) = (load.request(length, 1), Instant::now());
            match load.engine.run(&heavy, request)?.into_iter().last() {
                Some(Event::Ended(ended)) => Ok(ended.outcome.map(|_| began.elapsed())?),
                _ => Err(anyhow!("the engine stopped")),
            }
        };
        let (alone, mut speed_kept) = (prefill(load)?, None);
        let gaps = Gaps::measure(load, format!("a prompt of {length} tokens"), |load| {
            prefill(load).map(|contended| speed_kept = Some(alone.div_duration_f64(contended)))
        })?;
        Ok(Gaps { speed_kept, ..gaps })
    }
}

impl fmt::Display for Gaps {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "gaps between {} tokens beside {}", self.tokens, self.beside)?;
        for (name, contended, alone) in [
            ("median", self.contended.median, self.alone.median),
            ("99th", self.contended.p99, self.alone.p99),
        ] {
            let (time, ratio) = (contended * 1e3, contended / alone);
            write!(out, "\n  {name:7}{time:8.1} ms, {ratio:.2} times {:.1} ms alone", alone * 1e3)?;
        }
        let kept = |kept: f64| write!(out, "\n  the prompt kept {:.0}% of its speed", kept * 1e2);
        self.speed_kept.map_or(Ok(()), kept)
    }
}
