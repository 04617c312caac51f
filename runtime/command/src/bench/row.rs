//! A benchmark's shapes, and the work that each one needs at the least.

use std::fmt;
use std::str::FromStr;

use anyhow::{Result, ensure};
use plimsoll_capacity::{Tokens, pages_for};
use plimsoll_engine::backend::{BackendInfo, Peak};
use plimsoll_server::deployment::Work;
use serde::Serialize;

/// Streams that each decode `output` tokens after their first, or else only prefill.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Row {
    pub streams: u32,
    pub prompt: u32,
    pub output: u32,
}

impl Row {
    pub const fn new(streams: u32, prompt: u32, output: u32) -> Self {
        Self { streams, prompt, output }
    }

    /// The rows that run by default, made small enough for this deployment.
    pub fn usual(info: &BackendInfo) -> Vec<Self> {
        let shapes = [
            (1, 8, 128),
            (16, 128, 64),
            (64, 128, 64),
            (1, 4_096, 256),
            (1, 512, 0),
            (1, 4_096, 0),
        ];
        let mut rows = Vec::new();
        for (streams, prompt, output) in shapes {
            let row = Self::new(streams, prompt, output).within(info.capacity.context().0);
            let row = Self { streams: row.streams.min(row.most_streams(info)), ..row };
            if !rows.contains(&row) {
                rows.push(row);
            }
        }
        rows
    }

    /// A row that was asked for is never adjusted.
    pub fn check(self, info: &BackendInfo) -> Result<Self> {
        let (window, most) = (info.capacity.context().0, self.most_streams(info));
        ensure!(
            self.tokens() <= window,
            "{self} needs a window of {} tokens, not {window}",
            self.tokens()
        );
        ensure!(
            self.streams <= most,
            "{self} does not fit: at most {most} such streams run at once"
        );
        Ok(self)
    }

    /// The same proportions, in a window that may be smaller.
    pub fn within(self, window: u64) -> Self {
        let (room, wanted) = (window.saturating_sub(1), self.tokens() - 1);
        let scale = |tokens: u32| (u64::from(tokens) * room.min(wanted) / wanted) as u32;
        Self { prompt: scale(self.prompt).max(1), output: scale(self.output), ..self }
    }

    fn tokens(self) -> u64 {
        u64::from(self.prompt) + u64::from(self.output) + 1
    }

    fn most_streams(self, info: &BackendInfo) -> u32 {
        let each = pages_for(Tokens(self.tokens()), info.capacity.page());
        let batch =
            (info.limits.sequences as u64 * info.stages as u64).min(info.limits.slots as u64);
        (info.capacity.pool().0 / each.0).min(batch) as u32
    }

    /// The timed part's tokens, bytes read and arithmetic. Weights count once for each step, which
    /// for a mixture of experts is the least that a batch can read.
    fn cost(self, work: &Work) -> (f64, f64, f64) {
        let [streams, prompt, output] = [self.streams, self.prompt, self.output].map(f64::from);
        let (tokens, logits, steps, keys) = match self.output {
            0 => (streams * prompt, streams, 1.0, (prompt + 1.0) / 2.0),
            _ => (streams * output, streams * output, output, prompt + (output + 1.0) / 2.0),
        };
        let keys_read = if self.output == 0 { tokens } else { tokens * keys };
        let bytes = steps * work.weight_bytes as f64 + keys_read * work.bytes_per_key as f64;
        let per_token = work.layer_flops as f64 + keys * work.flops_per_key as f64;
        (tokens, bytes, tokens * per_token + logits * work.head_flops as f64)
    }
}

impl FromStr for Row {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (streams, lengths) = text.trim().split_once('x')?;
            let (prompt, output) = lengths.split_once('+')?;
            Some(Self::new(streams.parse().ok()?, prompt.parse().ok()?, output.parse().ok()?))
        };
        let row = parse().filter(|row| row.streams > 0 && row.prompt > 0);
        row.ok_or("expected STREAMSxPROMPT+OUTPUT, such as 16x128+64 or 1x4096+0")
    }
}

impl fmt::Display for Row {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}x{}+{}", self.streams, self.prompt, self.output)
    }
}

/// A row's speed.
#[derive(Serialize)]
pub struct Measured {
    name: String,
    #[serde(flatten)]
    row: Row,
    seconds: f64,
    tokens_per_second: f64,
    bytes_per_second: f64,
    flops_per_second: f64,
    /// The speed at which memory or arithmetic, whichever is slower, would be at its peak.
    limit_tokens_per_second: Option<f64>,
}

impl Measured {
    pub fn new(row: Row, seconds: f64, work: &Work, peak: Option<Peak>) -> Self {
        let (tokens, bytes, flops) = row.cost(work);
        let least =
            peak.map(|peak| (bytes / peak.bytes_per_second).max(flops / peak.flops_per_second));
        Self {
            name: format!("{} {row}", if row.output == 0 { "prefill" } else { "decode" }),
            row,
            seconds,
            tokens_per_second: tokens / seconds,
            bytes_per_second: bytes / seconds,
            flops_per_second: flops / seconds,
            limit_tokens_per_second: least.map(|least| tokens / least),
        }
    }

    pub fn heading() -> String {
        format!(
            "{:22}{:>10}{:>9}{:>10}{:>10}{:>10}",
            "row", "tokens/s", "GB/s", "GFLOP/s", "limit", "of limit"
        )
    }
}

impl fmt::Display for Measured {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (speed, bytes, flops) =
            (self.tokens_per_second, self.bytes_per_second, self.flops_per_second);
        write!(out, "{:22}{speed:10.1}{:9.1}{:10.0}", self.name, bytes / 1e9, flops / 1e9)?;
        let limit = |limit| write!(out, "{limit:10.0}{:9.0}%", 100.0 * speed / limit);
        self.limit_tokens_per_second.map_or(Ok(()), limit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_shrinks_to_its_window_and_never_grows() {
        let row: Row = "1x4096+256".parse().unwrap();
        assert_eq!(row.within(4_353), row);
        assert_eq!(row.within(1 << 20), row);
        assert!([17, 783, 4_352].iter().all(|&window| row.within(window).tokens() <= window));
    }

    #[test]
    fn work_counts_every_key_that_each_token_attends_to() {
        let work = Work {
            weight_bytes: 1_000,
            layer_flops: 100,
            head_flops: 10_000,
            bytes_per_key: 1,
            flops_per_key: 1,
        };
        // Two streams attend to 4 and then 5 keys; a prompt of three, to 1, 2 and 3.
        assert_eq!(Row::new(2, 3, 2).cost(&work), (4.0, 2_018.0, 40_418.0));
        assert_eq!(Row::new(1, 3, 0).cost(&work), (3.0, 1_003.0, 10_306.0));
    }
}
