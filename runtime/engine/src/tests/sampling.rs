use crate::sampling::{plain, uniform};
use crate::step::*;

/// Probabilities 1/8, 1/2, 1/8 and 1/4.
fn logits() -> [f32; 4] {
    [0.125f32, 0.5, 0.125, 0.25].map(|probability| probability.ln() + 3.0)
}

fn sample(logits: &[f32], pick: Pick, step: &Step) -> Sampled {
    let (adjustments, mask) = (0..step.adjustments.len() as u32, step.masks.first().map(|_| 0));
    plain(logits, &Sample { row: 0, span: 0, pick, adjustments, mask, logprobs: Some(5) }, step)
}

/// How many of 840 evenly spaced draws choose each token.
fn shares(temperature: f32, top_k: u32, top_p: f32, min_p: f32) -> [u32; 4] {
    let mut counts = [0; 4];
    for index in 0..840u64 {
        let uniform = (((2 * index + 1) << 31) / 840) as u32;
        let pick = Pick::Draw(Draw { temperature, top_k, top_p, min_p, uniform });
        counts[sample(&logits(), pick, &Step::default()).token.unwrap() as usize] += 1;
    }
    counts
}

#[test]
fn draws_follow_the_probabilities_that_each_filter_leaves() {
    assert_eq!(shares(1.0, 0, 1.0, 0.0), [105, 420, 105, 210]);
    assert_eq!(shares(1.0, 3, 1.0, 0.0), [120, 480, 0, 240]);
    assert_eq!(shares(1.0, 0, 0.7, 0.0), [0, 560, 0, 280]);
    assert_eq!(shares(1.0, 0, 1.0, 0.3), [0, 560, 0, 280]);
    assert_eq!(shares(0.5, 2, 1.0, 0.0), [0, 672, 0, 168]);
    assert_eq!(shares(1.0, 2, 0.6, 0.0), [0, 840, 0, 0]);
    assert_eq!(shares(1.0, 0, 0.0, 1.0), [0, 840, 0, 0]);
    assert_eq!(shares(f32::MIN_POSITIVE, 9, 1.0, 0.0), [0, 840, 0, 0]);
}

#[test]
fn log_probabilities_ignore_adjustments_and_masks_and_ties_go_to_the_lower_token() {
    let adjustments = vec![Adjustment { token: 3, repetition: 2.0, add: 0.0 }];
    let step = Step { adjustments, masks: vec![0b1101], ..Step::default() };
    let sampled = sample(&logits(), Pick::Greedy, &step);
    assert_eq!(sampled.token, Some(0));
    assert!((sampled.logprob - 0.125f32.ln()).abs() < 1e-6);
    assert_eq!(sampled.top.map(|top| top.0)[..5], [1, 3, 0, 2, 0]);
}

#[test]
fn broken_logits_or_an_empty_mask_give_no_token() {
    for broken in [f32::NAN, f32::INFINITY] {
        assert_eq!(sample(&[0.0, broken], Pick::Given(0), &Step::default()).token, None);
    }
    let only_first = Step { masks: vec![1], ..Step::default() };
    assert_eq!(sample(&[f32::NEG_INFINITY, 0.0], Pick::Greedy, &only_first).token, None);
}

#[test]
fn a_draw_changes_with_each_of_seed_choice_and_position() {
    let mut draws = [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1), (1 << 32, 0, 0)]
        .map(|(seed, choice, position)| uniform(seed, choice, position));
    draws.sort_unstable();
    assert!(draws.is_sorted_by(|a, b| a < b));
}
