//! Prompts beside other tenants' streams, on a device whose steps take a known time.

use super::oracle::reply;
use super::*;
use crate::step::Step;

const KEYS_A_ROW: u32 = 100;
const PROMPT: usize = 900;

/// The weights take 8 ms to read, and meanwhile a row takes 1 ms; then attention takes its own.
fn cost(step: &Step) -> Duration {
    let keys = step.spans.iter().flat_map(|span| (span.position..).take(span.rows.len()));
    Duration::from_millis(step.tokens.len().max(8) as u64)
        + Duration::from_millis(keys.sum::<u32>().into()) / KEYS_A_ROW
}

fn rig(slowdown: f64, in_flight: usize) -> Rig {
    let mut model = Model::new(capacity::<1_000, 4_000, 16>(), 256, 8);
    model.info.in_flight = in_flight;
    let rig = Rig::new(model, settings());
    rig.engine.pace(slowdown, KEYS_A_ROW.into());
    rig.probe.lock().cost = Some(cost);
    rig
}

/// Runs a long prompt of `tenant` beside a stream of `light`. Gives the time that it took, and the
/// most by which it slowed one of the stream's steps.
fn beside_a_stream(rig: &mut Rig, tenant: &str) -> (Duration, f64) {
    let (stream, long) = (|| request(&[1], 990), || request(&noise(1, PROMPT), 1));
    let streaming = rig.send("light", stream());
    rig.turns(4);
    let (prompt, began, mut worst) = (rig.send(tenant, long()), rig.probe.spent(), 0f64);
    while prompt.tokens().is_empty() {
        let before = rig.probe.spent();
        rig.turn();
        let alone = 8.0 + streaming.tokens().len() as f64 / f64::from(KEYS_A_ROW);
        worst = worst.max((rig.probe.spent() - before).as_secs_f64() * 1e3 / alone);
    }
    let took = rig.probe.spent() - began;
    assert!(streaming.tokens().len() < 990, "the stream ended before the prompt");
    rig.settle();
    assert_eq!((streaming.tokens(), prompt.tokens()), (reply(&stream()), reply(&long())));
    (took, worst)
}

#[test]
fn another_tenants_prompt_slows_a_stream_by_the_chosen_factor_and_keeps_half_its_speed() {
    let (unpaced, stall) = beside_a_stream(&mut rig(f64::INFINITY, 1), "heavy");
    assert!(stall > 100.0, "{stall}");
    let mut previous = 2 * unpaced;
    for slowdown in [3.0, 10.0] {
        let (took, worst) = beside_a_stream(&mut rig(slowdown, 1), "heavy");
        assert!((0.8..1.25).contains(&(worst / slowdown)), "{worst} for {slowdown}");
        assert!(std::mem::replace(&mut previous, took) > took, "{took:?} against {unpaced:?}");
    }
}

#[test]
fn a_prompt_ends_at_the_least_slowdown_and_with_steps_that_overlap() {
    for (slowdown, in_flight) in [(1.0, 1), (1.0, 2), (3.0, 2)] {
        let (_, worst) = beside_a_stream(&mut rig(slowdown, in_flight), "heavy");
        assert!(worst < 5.0, "{worst} for {slowdown}");
    }
}

#[test]
fn a_prompt_takes_full_steps_alone_and_beside_its_own_tenants_stream() {
    let mut rig = rig(3.0, 1);
    rig.answer("heavy", request(&noise(2, PROMPT), 1));
    assert_eq!(std::mem::take(&mut rig.probe.lock().steps)[0], [256]);
    beside_a_stream(&mut rig, "light");
    assert!(rig.probe.lock().steps.contains(&vec![1, 255]));
}

#[test]
fn a_spell_of_slow_steps_does_not_loosen_the_pace_once_it_is_over() {
    let mut rig = rig(3.0, 1);
    rig.probe.lock().cost = Some(|step| 10 * cost(step));
    let _both =
        (rig.send("light", request(&[1], 990)), rig.send("heavy", request(&noise(1, PROMPT), 1)));
    rig.turns(20);
    rig.probe.lock().cost = Some(|step| Duration::from_millis(7 + step.tokens.len() as u64) / 10);
    rig.turns(20);
    let steps = std::mem::take(&mut rig.probe.lock().steps);
    // A step of 17 rows takes three times as long as one of 1.
    assert!(steps[37..].iter().all(|spans| spans.iter().sum::<usize>() <= 25), "{steps:?}");
    assert!(steps[37..].iter().all(|spans| spans.len() == 2), "{steps:?}");
}
