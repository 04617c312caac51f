//! A light tenant's time to first token while another tenant sends all that it may.

use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::{Context, Result, ensure};
use plimsoll_engine::{Event, Rejection, Tenant};
use serde::Serialize;

use super::load::Load;
use super::row::Row;

const PROBES_PER_ROUND: usize = 10;
const LIGHT_PROMPT: u32 = 32;

/// All times are in seconds.
#[derive(Serialize)]
pub struct Flood {
    /// The flood's requests that ran or waited at once.
    flood_requests: usize,
    probes: usize,
    /// The yardstick's two parts, measured on an idle engine with one stream.
    decode_step: f64,
    prefill_chunk: f64,
    first_token_median: f64,
    first_token_worst: f64,
}

pub fn measure(load: &mut Load) -> Result<Flood> {
    let engine = load.engine;
    let (limits, window) = (engine.info().limits, engine.info().capacity.context().0);
    let steps = Row::new(1, LIGHT_PROMPT, 32).within(window);
    let decode_step = load.time(steps)? / f64::from(steps.output);
    let chunk = Row::new(1, limits.rows as u32, 0).within(window);
    let prefill_chunk = load.time(chunk)?;

    let (heavy, light) = (Tenant::named("heavy"), Tenant::named("light"));
    let shape = Row::new(1, 2 * chunk.prompt, 64).within(window);
    let (sender, ends) = mpsc::channel();
    let (mut running, mut outstanding, mut flood_requests) = (Vec::new(), 0, 0);
    let (probes, mut times) = (PROBES_PER_ROUND * load.rounds, Vec::new());
    for probe in 0..probes {
        outstanding -= ends.try_iter().count();
        // Twice what can run, so that the flood always has requests waiting.
        while outstanding < 2 * limits.slots {
            let admitted =
                match engine.admit(&heavy, vec![load.request(shape.prompt, shape.output)]) {
                    Err(Rejection::TenantQueueFull { .. } | Rejection::QueueFull { .. }) => break,
                    other => other?,
                };
            let sender = sender.clone();
            let sink = move |_, event| !matches!(event, Event::Ended(_)) || sender.send(()).is_ok();
            running.push(engine.submit(admitted, sink));
            outstanding += 1;
        }
        flood_requests = flood_requests.max(outstanding);
        // Probes arrive at every point of a step, not only at its start.
        thread::sleep(Duration::from_secs_f64(
            prefill_chunk * (1.0 + probe as f64 / probes as f64),
        ));

        let (request, began) = (load.request(steps.prompt, 1), Instant::now());
        let mut events = engine.run(&light, request)?.into_iter();
        let first = events.find(|event| *event != Event::Started).context("the engine stopped")?;
        ensure!(matches!(first, Event::Token(_)), "the light tenant got no token: {first:?}");
        times.push(began.elapsed().as_secs_f64());
    }
    times.sort_by(f64::total_cmp);
    let (first_token_median, first_token_worst) = (times[probes / 2], times[probes - 1]);
    Ok(Flood {
        flood_requests,
        probes,
        decode_step,
        prefill_chunk,
        first_token_median,
        first_token_worst,
    })
}

impl fmt::Display for Flood {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (step, chunk) = (self.decode_step * 1e3, self.prefill_chunk * 1e3);
        writeln!(out, "one decode step {step:.1} ms, one prefill chunk {chunk:.1} ms")?;
        write!(
            out,
            "{} first tokens beside {} requests of another tenant",
            self.probes, self.flood_requests
        )?;
        for (name, seconds) in
            [("median", self.first_token_median), ("worst", self.first_token_worst)]
        {
            let time = seconds * 1e3;
            write!(
                out,
                "\n  {name:7}{time:8.1} ms, {:.2} times a step plus a chunk",
                time / (step + chunk)
            )?;
        }
        Ok(())
    }
}
