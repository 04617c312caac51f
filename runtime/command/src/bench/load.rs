//! Synthetic requests, and the clock around them.

use std::sync::mpsc;
use std::time::Instant;

use anyhow::{Result, ensure};
use plimsoll_engine::{Engine, Event, Request, Tenant};

use super::row::Row;

pub struct Load<'a> {
    pub engine: &'a Engine,
    pub rounds: usize,
    requests: u64,
}

impl<'a> Load<'a> {
    pub fn new(engine: &'a Engine, rounds: usize) -> Self {
        Self { engine, rounds, requests: 0 }
    }

    /// A greedy request with no stop token, and a salt of its own so that no cache helps it.
    pub fn request(&mut self, prompt: u32, max_tokens: u32) -> Request {
        self.requests += 1;
        let mut random = blake3::Hasher::new().update(&self.requests.to_le_bytes()).finalize_xof();
        let token = |_| {
            let mut bytes = [0; 4];
            random.fill(&mut bytes);
            u32::from_le_bytes(bytes) % self.engine.info().vocab
        };
        let cache_salt = Some(self.requests.to_string());
        Request {
            prompt: (0..prompt).map(token).collect(),
            max_tokens,
            cache_salt,
            ..Request::default()
        }
    }

    pub fn warm_up(&mut self) -> Result<()> {
        self.run(Row::new(1, 64, 2).within(self.engine.info().capacity.context().0)).map(drop)
    }

    /// The median seconds of a row's decoding, or of its prefill if it has no output.
    pub fn time(&mut self, row: Row) -> Result<f64> {
        let mut times =
            (0..self.rounds).map(|_| self.time_once(row)).collect::<Result<Vec<_>>>()?;
        times.sort_by(f64::total_cmp);
        let median = times[times.len() / 2];
        ensure!(median > 0.0, "{row} has too little output to be timed");
        Ok(median)
    }

    fn time_once(&mut self, row: Row) -> Result<f64> {
        let (whole, decoding) = self.run(row)?;
        Ok(match row {
            Row { output: 0, .. } => whole,
            Row { streams: 1, .. } => decoding,
            // Early streams decode while late ones prefill, so the prefill is timed on its own.
            _ => whole - self.run(Row { output: 0, ..row })?.0,
        })
    }

    /// The seconds until every stream has ended, and those that the last one spent decoding.
    fn run(&mut self, row: Row) -> Result<(f64, f64)> {
        let requests: Vec<_> =
            (0..row.streams).map(|_| self.request(row.prompt, row.output + 1)).collect();
        let ((sender, ends), began) = (mpsc::channel(), Instant::now());
        let mut running = Vec::new();
        for (stream, request) in requests.into_iter().enumerate() {
            // A tenant each, so that no tenant's ceiling narrows the batch.
            let admitted = self.engine.admit(&Tenant::named(&stream.to_string()), vec![request])?;
            let sender = sender.clone();
            running.push(self.engine.submit(admitted, move |_, event| match event {
                Event::Ended(ended) => sender.send((ended, began.elapsed())).is_ok(),
                _ => true,
            }));
        }
        let mut times = (0.0, 0.0);
        for _ in &running {
            let (ended, elapsed) = ends.recv()?;
            ended.outcome?;
            ensure!(ended.reply_tokens == row.output + 1, "a stream of {row} ended early");
            times = (elapsed.as_secs_f64(), ended.decode_time.as_secs_f64());
        }
        Ok(times)
    }
}
