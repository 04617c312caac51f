//! `plimsoll audit exposure`: who was answered in a period, and whose text could then have been in
//! a pool.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::doubts::{self, Cause, Doubt};
use super::presence::{Mark, Presence, Reason, Surroundings, Verdict};
use super::record::Event;
use super::runs::{Logs, Run};
use super::{Period, later, output, time};
use crate::print;

/// The defaults of the prefix cache's time, a ticket's lifetime and a hand-off's timeout, summed.
const DEFAULT_LIFETIME: u64 = 300 + 60 + 30;

/// What is allowed beyond a lifetime, for a slow transfer and for the zeroing of freed pages.
const ZEROING_SECONDS: u64 = 60;

#[derive(Args)]
pub struct Options {
    /// Audit logs, in any order; `-` is standard input
    #[arg(value_name = "LOG", required = true)]
    logs: Vec<PathBuf>,
    /// The period's first moment
    #[arg(long, value_name = "TIME", value_parser = time)]
    from: Timestamp,
    /// Its last
    #[arg(long, value_name = "TIME", value_parser = time)]
    to: Timestamp,
    /// Only the workers that had this fingerprint
    #[arg(long, value_name = "F")]
    fingerprint: Option<String>,
    /// How long pages outlast their request, where a log does not say
    #[arg(long, value_name = "SECONDS", default_value_t = DEFAULT_LIFETIME)]
    assume_cached: u64,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

/// Every tenant that a record names, and its presence in each run, by index.
type Tenants = BTreeMap<String, BTreeMap<usize, Presence>>;

/// The pools in which each tenant's text could have been.
type Exposed<'a> = BTreeMap<&'a str, Vec<(&'a Run, Verdict)>>;

pub(super) fn run(options: &Options) -> Result<()> {
    let period = Period::new(Some(options.from), Some(options.to))?;
    let mut tenants = Tenants::new();
    let logs = Logs::read(&options.logs, |run, fields, event| {
        let tenant = match &event {
            Event::Admit { tenant, .. } | Event::Cleared { tenant } => tenant,
            Event::End(end) => end.tenant,
            Event::Keys(keys) => {
                return keys
                    .iter()
                    .for_each(|key| _ = tenants.entry(key.tenant.clone()).or_default());
            }
            Event::Stop | Event::Stuck | Event::Lost(_) | Event::Other => return,
        };
        let pools = tenants.entry(tenant.into()).or_default();
        pools.entry(run).or_default().add(
            Mark { seq: fields.seq, time: fields.time },
            &event,
            period,
        );
    })?;

    let (mut exposed, mut doubts) = (Exposed::new(), doubts::of_logs(&logs, period));
    for (index, run) in chosen(&logs, options.fingerprint.as_deref())? {
        if run.over >= period.from {
            doubts.extend(judge(index, run, &tenants, period, options.assume_cached, &mut exposed));
        }
    }
    if options.json {
        let all = json!({
            "from": period.from,
            "to": period.to,
            "fingerprint": options.fingerprint,
            "records": logs.records,
            "tenants": exposed.iter().map(|(name, pools)| tenant_json(name, pools)).collect::<Value>(),
            "doubts": doubts.iter().map(Doubt::json).collect::<Value>(),
        });
        return print(&format!("{all:#}"));
    }
    let heading = ["tenant", "answered", "in a pool because", "workers"].map(String::from).into();
    let rows = exposed.iter().map(|(name, pools)| tenant_row(name, pools));
    print(&output::table(&[heading].into_iter().chain(rows).collect::<Vec<_>>(), 1..2))?;
    output::warn(&doubts);
    Ok(())
}

/// A run whose records give no fingerprint may have had any.
fn chosen<'a>(logs: &'a Logs, wanted: Option<&str>) -> Result<Vec<(usize, &'a Run)>> {
    let has_it = |run: &Run| wanted.is_none_or(|it| it.eq_ignore_ascii_case(&run.fingerprint));
    let mut known: BTreeSet<_> = logs.runs.iter().map(|run| &*run.fingerprint).collect();
    known.remove("");
    // A slip must not read as "nobody was affected".
    ensure!(
        wanted.is_none() || logs.runs.iter().any(has_it),
        "no record has that fingerprint; the logs have {:?}",
        Vec::from_iter(known)
    );
    let runs = logs.runs.iter().enumerate();
    Ok(runs.filter(|(_, run)| has_it(run) || run.fingerprint.is_empty()).collect())
}

/// Adds the tenants of one pool to `exposed`, and gives the doubts about it.
fn judge<'a>(
    index: usize,
    run: &'a Run,
    tenants: &'a Tenants,
    period: Period,
    assumed: u64,
    exposed: &mut Exposed<'a>,
) -> Vec<Doubt<'a>> {
    let mut gaps = doubts::gaps(run);
    gaps.retain(|gap| gap.times.from <= period.to);
    let ends = gaps.iter().filter(|gap| gap.cause != Cause::NoStop).map(|gap| gap.times.to);
    let last_gap = ends.max();
    // Anyone may have been admitted in a gap, and be there still unless it was long ago
    // and the engine has been freeing pages.
    let lifetime = run.lifetime.unwrap_or(assumed).saturating_add(ZEROING_SECONDS);
    let freeing_until = run.stuck.map_or(period.from, |stuck| stuck.min(period.from));
    let recent_gap = last_gap.filter(|&end| later(end, lifetime) >= freeing_until);
    let assumed_lifetime = run.is_of_first_release().then_some(assumed);
    let around = Surroundings { assumed_lifetime, has_gap: last_gap.is_some() };
    for (name, pools) in tenants {
        let presence = pools.get(&index);
        let mut verdict = presence.map(|it| it.verdict(period, &around)).unwrap_or_default();
        if recent_gap.is_some_and(|end| !presence.is_some_and(|it| it.was_cleared_after(end))) {
            verdict.reasons.insert(Reason::Gap);
        }
        if !verdict.reasons.is_empty() {
            exposed.entry(name).or_default().push((run, verdict));
        }
    }
    let mut doubts = doubts::of_gaps(run, &gaps);
    if run.is_of_first_release() && !run.fingerprint.is_empty() && run.seen.from <= period.to {
        let message =
            format!("its pages are assumed to outlast a request by {assumed} s (--assume-cached)");
        doubts.push(Doubt { kind: "assumed", run: Some(run), times: None, message });
    }
    doubts
}

fn totals(pools: &[(&Run, Verdict)]) -> (u64, BTreeSet<Reason>) {
    let verdicts = pools.iter().map(|(_, verdict)| verdict);
    (
        verdicts.clone().map(|it| it.answered).sum(),
        verdicts.flat_map(|it| &it.reasons).copied().collect(),
    )
}

fn tenant_row(name: &str, pools: &[(&Run, Verdict)]) -> Vec<String> {
    let (answered, reasons) = totals(pools);
    let reasons: Vec<_> = reasons.into_iter().map(Reason::words).collect();
    let mut workers: BTreeSet<_> = pools.iter().map(|(run, _)| &*run.worker).collect();
    workers.remove("");
    vec![name.into(), answered.to_string(), reasons.join(", "), Vec::from_iter(workers).join(", ")]
}

fn tenant_json(name: &str, pools: &[(&Run, Verdict)]) -> Value {
    let known = |text: &str| Value::from(Some(text).filter(|text| !text.is_empty()));
    let pool = |(run, verdict): &&(&Run, Verdict)| {
        json!({
            "worker": known(&run.worker),
            "run": known(&run.name),
            "fingerprint": known(&run.fingerprint),
            "answered": verdict.answered,
            "reasons": verdict.reasons,
        })
    };
    let mut in_order: Vec<_> = pools.iter().collect();
    in_order.sort_by_key(|(run, _)| (run.seen.from, &run.name));
    let (answered, reasons) = totals(pools);
    let pools: Value = in_order.iter().map(pool).collect();
    json!({ "tenant": name, "answered": answered, "reasons": reasons, "pools": pools })
}
