//! The fuzz target: seeded schemas, and a seeded reply to each, under the server's own limits.
//!
//! `FUZZ_SECONDS` makes it run for that long, from the seed `FUZZ_SEED`. It prints the seed of each
//! schema that was slow or ended badly. Zero seconds tries one, and `FUZZ_SHOW` prints it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use super::*;

const SHORT_FORM: u64 = 40;
const TOKENS: usize = 48;

/// The most that one request's two workers may hold: their limits, and the program's own pages.
const MOST_HELD: u64 = 2 * COMPILE_BYTES + CHOICE_BYTES + (32 << 20);

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().expect(name))
}

/// A random reply. If it is complete, it must be JSON.
async fn ramble(rig: &Rig, compiled: &Arc<Compiled>, seed: u64) -> Result<(), Refusal> {
    let (mut choice, mut reply) = (Choice::new(compiled), Vec::new());
    let mut random = fastrand::Rng::with_seed(seed);
    for _ in 0..TOKENS {
        let token = random.choice(choice.allowed()).expect("a mask allows some token");
        let is_end = rig.text.defaults.eos.contains(&token);
        reply.extend((!is_end).then_some(token));
        if is_end || choice.accept(token).await? {
            let text = rig.text.tokenizer.decode(&reply);
            let parsed = serde_json::from_str::<serde::de::IgnoredAny>(&text);
            assert!(parsed.is_ok(), "seed {seed}: {text}");
            break;
        }
    }
    Ok(())
}

/// What became of a schema, in a word or two.
async fn outcome(rig: &Rig, seed: u64) -> &'static str {
    let schema = schemas::generate(seed);
    if std::env::var_os("FUZZ_SHOW").is_some() {
        println!("{schema}");
    }
    let (refusal, is_late) = match rig.compile("fuzz", &schema).await {
        Err(refusal) => (refusal, false),
        Ok(compiled) => match ramble(rig, &compiled, seed).await {
            Ok(()) => return "enforced",
            Err(refusal) => (refusal, true),
        },
    };
    let words = refusal.to_string();
    let names_limit = words.contains("over the limit of") || words.contains("more than");
    if is_late || !matches!(refusal, Refusal::Schema(_)) {
        println!("seed {seed}: {words}");
    }
    match refusal {
        _ if words.contains("panic") || words.contains("could not be compiled") => {
            panic!("seed {seed}: {words}")
        }
        Refusal::Schema(_) | Refusal::Slow(_) if is_late && names_limit => "stopped in its reply",
        Refusal::Slow(_) => "over the time",
        Refusal::Schema(_) if !is_late && names_limit => "over a limit",
        Refusal::Schema(_) if !is_late => "invalid",
        _ => panic!("seed {seed}: {words}"),
    }
}

#[tokio::test]
async fn no_schema_passes_the_limits_on_time_and_memory() {
    let rig = Rig::new(Limits::new(None, 1, limits().wait));
    let (first, began) = (setting("FUZZ_SEED").unwrap_or(0), Instant::now());
    let goes_on = |seed: &u64| match setting("FUZZ_SECONDS") {
        Some(seconds) => *seed == first || began.elapsed().as_secs() < seconds,
        None => seed - first < SHORT_FORM,
    };
    let (mut outcomes, peak) = (BTreeMap::<_, u64>::new(), AtomicU64::new(0));
    for seed in (first..).take_while(goes_on) {
        // It also fails a schema that has no outcome in two minutes.
        let watch = until(|| {
            let held = rig.held();
            peak.fetch_max(held, Relaxed);
            assert!(held <= MOST_HELD, "seed {seed}: {held} bytes");
            false
        });
        let started = Instant::now();
        tokio::select! {
            outcome = outcome(&rig, seed) => *outcomes.entry(outcome).or_default() += 1,
            () = watch => {}
        }
        if started.elapsed() > Duration::from_secs(1) {
            println!("seed {seed}: {:.1?}", started.elapsed());
        }
        rig.settle().await;
        assert!(!rig.grammars.is_lost(), "seed {seed}");
    }
    println!("{outcomes:?}; at most {} MiB", peak.into_inner() >> 20);
    let seen = |outcome| outcomes.contains_key(outcome);
    let is_few = outcomes.values().sum::<u64>() < SHORT_FORM;
    assert!(is_few || seen("enforced") && seen("over a limit"), "too gentle: {outcomes:?}");
}
