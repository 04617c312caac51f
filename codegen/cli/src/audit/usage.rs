//! `plimsoll audit usage`: what each tenant was served.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use jiff::Timestamp;
use serde_json::{Map, Value, json};

use super::doubts::{self, Doubt};
use super::record::{End, Event};
use super::runs::Logs;
use super::{Period, output, time};
use crate::print;

#[derive(Args)]
pub struct Options {
    /// Audit logs, in any order; `-` is standard input
    #[arg(value_name = "LOG", required = true)]
    logs: Vec<PathBuf>,
    /// Count requests that ended at this time or later
    #[arg(long, value_name = "TIME", value_parser = time)]
    from: Option<Timestamp>,
    /// Count requests that ended before this time
    #[arg(long, value_name = "TIME", value_parser = time)]
    to: Option<Timestamp>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// Print it as CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
}

/// The last three are for replies that were begun and not finished.
const COLUMNS: [&str; 7] = [
    "requests",
    "prompt_tokens",
    "cached_tokens",
    "completion_tokens",
    "interrupted_requests",
    "interrupted_prompt_tokens",
    "interrupted_completion_tokens",
];

type Sums = [u64; COLUMNS.len()];

fn counts(end: &End) -> Sums {
    let End { prompt_tokens: prompt, cached_tokens: cached, completion_tokens: reply, .. } = *end;
    if end.is_whole { [1, prompt, cached, reply, 0, 0, 0] } else { [0, 0, 0, 0, 1, prompt, reply] }
}

pub(super) fn run(options: &Options) -> Result<()> {
    let period = Period::new(options.from, options.to)?;
    let mut tenants = BTreeMap::<String, Sums>::new();
    let logs = Logs::read(&options.logs, |_, fields, event| match event {
        Event::End(end) if end.is_answered() && (period.from..period.to).contains(&fields.time) => {
            let sums = tenants.entry(end.tenant.into()).or_default();
            sums.iter_mut()
                .zip(counts(&end))
                .for_each(|(sum, more)| *sum = sum.saturating_add(more));
        }
        _ => {}
    })?;
    let mut doubts = doubts::of_logs(&logs, period);
    for run in &logs.runs {
        let mut gaps = doubts::gaps(run);
        gaps.retain(|gap| gap.times.touches(period));
        doubts.extend(doubts::of_gaps(run, &gaps));
    }

    if options.json {
        let row = |(tenant, sums): (&String, &Sums)| {
            let sums = COLUMNS.iter().zip(sums).map(|(name, sum)| (name.to_string(), json!(sum)));
            [("tenant".into(), json!(tenant))].into_iter().chain(sums).collect::<Map<_, _>>()
        };
        let all = json!({
            "from": options.from,
            "to": options.to,
            "records": logs.records,
            "tenants": tenants.iter().map(row).collect::<Value>(),
            "doubts": doubts.iter().map(Doubt::json).collect::<Value>(),
        });
        return print(&format!("{all:#}"));
    }
    let heading = ["tenant"].into_iter().chain(COLUMNS).map(String::from).collect();
    let row = |(tenant, sums): (String, Sums)| {
        [tenant].into_iter().chain(sums.map(|sum| sum.to_string())).collect()
    };
    let rows: Vec<_> = [heading].into_iter().chain(tenants.into_iter().map(row)).collect();
    print(&if options.csv {
        output::csv(&rows)?
    } else {
        output::table(&rows, 1..COLUMNS.len() + 1)
    })?;
    output::warn(&doubts);
    Ok(())
}
