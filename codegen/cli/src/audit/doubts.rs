//! What the logs do not show, and when it could have happened.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::Period;
use super::runs::{Damage, Logs, Run};

/// A time in which a run wrote, or may have written, records that the logs lack.
#[derive(Clone, Copy)]
pub(super) struct Gap {
    pub cause: Cause,
    pub times: Period,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cause {
    /// So many numbers are skipped.
    Missing(u64),
    /// The process could not write so many.
    Lost(u64),
    Cut,
    /// Unlike the others, this need not mean that any record is missing.
    NoStop,
}

pub(super) struct Doubt<'a> {
    pub kind: &'static str,
    pub run: Option<&'a Run>,
    pub times: Option<Period>,
    pub message: String,
}

/// Records are numbered as they are written, so neighbours' times can be in either order.
fn between(one: Timestamp, other: Timestamp) -> Period {
    Period { from: one.min(other), to: one.max(other) }
}

pub(super) fn gaps(run: &Run) -> Vec<Gap> {
    let (mut gaps, mut last, mut time) = (Vec::new(), 0, Timestamp::MIN);
    for (&first, stretch) in &run.stretches {
        if let count @ 1.. = first.saturating_sub(last).saturating_sub(1) {
            gaps.push(Gap {
                cause: Cause::Missing(count),
                times: between(time, stretch.times.from),
            });
        }
        (last, time) = (stretch.last, stretch.times.to);
    }
    if let Some((count, by)) = run.lost {
        let start = if run.is_of_first_release() { Timestamp::MIN } else { run.seen.from };
        gaps.push(Gap { cause: Cause::Lost(count), times: between(start, by) });
    }
    let mut rest = |cause, from| gaps.push(Gap { cause, times: between(from, run.over) });
    match run.damaged_after {
        _ if run.has_stopped => {}
        // With no numbers, nothing shows how much of the log each damaged line stands for.
        Some(_) if run.is_of_first_release() => rest(Cause::Cut, run.seen.from),
        Some(damaged) if damaged >= time => rest(Cause::Cut, time),
        _ if run.is_of_first_release() => {}
        _ => rest(Cause::NoStop, time),
    }
    gaps
}

/// One doubt for each cause among `gaps`, which are `run`'s.
pub(super) fn of_gaps<'a>(run: &'a Run, gaps: &[Gap]) -> Vec<Doubt<'a>> {
    let is_missing = |gap: &Gap| matches!(gap.cause, Cause::Missing(_));
    let doubt = |group: &[Gap]| {
        let times = Period { from: group[0].times.from, to: group[group.len() - 1].times.to };
        let count = |gap: &Gap| match gap.cause {
            Cause::Missing(count) | Cause::Lost(count) => count,
            Cause::Cut | Cause::NoStop => 0,
        };
        let count = group.iter().map(count).fold(0, u64::saturating_add);
        let (kind, message) = match group[0].cause {
            Cause::Missing(_) => ("missing", format!("the logs lack {count} of its records")),
            Cause::Lost(_) => ("lost", format!("it could not keep {count} of its records")),
            Cause::Cut => ("cut", "its log is cut short or damaged".into()),
            Cause::NoStop => (
                "no_stop",
                "it has no `stop`: it still runs, was killed, or has a later log".into(),
            ),
        };
        Doubt { kind, run: Some(run), times: Some(times), message }
    };
    gaps.chunk_by(|one, next| is_missing(one) && is_missing(next)).map(doubt).collect()
}

/// The doubts that are about no one run.
pub(super) fn of_logs(logs: &Logs, period: Period) -> Vec<Doubt<'static>> {
    let doubt = |kind, times, message| Doubt { kind, run: None, times, message };
    let damaged = |Damage { path, first_line, lines }: &Damage| {
        let which = format!("{lines} of its lines, the first of them line {first_line}");
        doubt("damaged", None, format!("{}: cannot read {which}", path.display()))
    };
    let mut doubts: Vec<_> = logs.damage.iter().map(damaged).collect();
    let end = |run: &Run| if run.is_of_first_release() { run.seen.to } else { run.over };
    let mut lives: Vec<_> = logs.runs.iter().map(|run| (run.seen.from, end(run))).collect();
    lives.sort_unstable();
    let Some(&(first, _)) = lives.first() else {
        doubts.push(doubt("uncovered", None, "the logs have no records".into()));
        return doubts;
    };
    // A side of the period that was left open asks for nothing beyond the logs.
    let mut covered = if period.from == Timestamp::MIN { first } else { Timestamp::MIN };
    lives.extend((period.to != Timestamp::MAX).then_some((Timestamp::MAX, Timestamp::MAX)));
    for (start, end) in lives {
        if covered < start && covered < period.to && period.from < start {
            let times = Period { from: covered.max(period.from), to: start.min(period.to) };
            doubts.push(doubt("uncovered", Some(times), "the logs show no worker".into()));
        }
        covered = covered.max(end);
    }
    doubts
}

impl Doubt<'_> {
    fn ends(&self) -> [Option<Timestamp>; 2] {
        let known = |time| Some(time).filter(|it| ![Timestamp::MIN, Timestamp::MAX].contains(it));
        self.times.map_or([None; 2], |times| [known(times.from), known(times.to)])
    }

    pub fn json(&self) -> Value {
        let [from, to] = self.ends();
        let named = self.run.filter(|run| !run.is_of_first_release());
        json!({
            "kind": self.kind,
            "worker": named.map(|run| &run.worker),
            "run": named.map(|run| &run.name),
            "from": from,
            "to": to,
            "message": self.message,
        })
    }

    pub fn words(&self) -> String {
        let who = match self.run {
            Some(run) if run.is_of_first_release() => "a worker of the first release: ".into(),
            Some(run) => format!("{} (run {}): ", run.worker, run.name),
            None => String::new(),
        };
        let when = match self.ends() {
            [Some(from), Some(to)] => format!(", from {from} to {to}"),
            [Some(from), None] => format!(", after {from}"),
            [None, Some(to)] => format!(", before {to}"),
            [None, None] => String::new(),
        };
        format!("{who}{}{when}", self.message)
    }
}
