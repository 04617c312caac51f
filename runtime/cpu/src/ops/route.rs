//! Chooses each row's experts.

use super::{Op, best, index_of, ranked};
use crate::loader::Vector;
use crate::memory::Rows;
use crate::pass::Pass;
use crate::{At, Error, Loader, ir};

/// The most groups of experts.
const MAX_GROUPS: usize = 32;

/// How a router's logits become weights.
#[derive(Clone, Debug)]
pub struct Routing {
    pub logit_scale: f32,
    /// With a bias, scores are sigmoids and the bias sways only the choice; without, a softmax.
    pub bias: Option<ir::Vector>,
    /// How many there are, and how many of them a row may choose from.
    pub groups: [usize; 2],
    pub normalise: bool,
    pub scale: f32,
    pub expert_scales: Option<ir::Vector>,
}

/// Chooses `ACTIVE` of `COUNT` experts for each row.
pub struct Route<const COUNT: usize, const ACTIVE: usize> {
    routing: Routing,
    bias: Option<Vector>,
    scales: Option<Vector>,
    logits: Rows<f32>,
    choices: Rows<u32>,
    weights: Rows<f32>,
}

impl<const COUNT: usize, const ACTIVE: usize> Route<COUNT, ACTIVE> {
    pub fn load(
        loader: &mut Loader,
        routing: Routing,
        logits: At,
        choices: At,
        weights: At,
    ) -> Result<(), Error> {
        let op = Self {
            bias: loader.optional(routing.bias.clone())?,
            scales: loader.optional(routing.expert_scales.clone())?,
            routing,
            logits: loader.value(logits, COUNT)?,
            choices: loader.value(choices, ACTIVE)?,
            weights: loader.value(weights, ACTIVE)?,
        };
        loader.push(op);
        Ok(())
    }
}

impl<const COUNT: usize, const ACTIVE: usize> Op for Route<COUNT, ACTIVE> {
    fn run(&self, pass: &Pass) {
        let exp = |x: f32| f64::from(x).exp() as f32;
        pass.each_row(pass.rows.clone(), |mut scratch, row| {
            // SAFETY: the row is this call's.
            let (logits, choices, weights) = unsafe {
                (self.logits.read(row), self.choices.write(row), self.weights.write(row))
            };
            let (scores, keys) = (scratch.take::<f32>(COUNT), scratch.take::<u64>(COUNT));
            let logits = logits.iter().map(|logit| logit * self.routing.logit_scale);
            let largest = logits.clone().fold(f32::NEG_INFINITY, f32::max);
            for (expert, logit) in logits.enumerate() {
                (scores[expert], keys[expert]) = match &self.bias {
                    Some(bias) => {
                        let score = (1.0 + exp(-logit)).recip();
                        (score, ranked(score + bias.values()[expert], expert))
                    }
                    None => (exp(logit - largest), ranked(logit, expert)),
                };
            }
            if let Some(bias) = self.bias.as_ref().filter(|_| self.routing.groups[0] > 1) {
                keep_groups(
                    keys,
                    |expert| scores[expert] + bias.values()[expert],
                    self.routing.groups,
                );
            }
            let chosen = best(keys, ACTIVE);
            chosen.sort_unstable_by_key(|&key| index_of(key));
            let total = match (self.routing.normalise, &self.bias) {
                (true, _) => chosen.iter().map(|&key| scores[index_of(key)]).sum::<f32>() + 1e-20,
                (false, None) => scores.iter().sum(),
                (false, Some(_)) => 1.0,
            };
            for ((choice, weight), &key) in choices.iter_mut().zip(weights).zip(&*chosen) {
                *choice = index_of(key) as u32;
                let own = self.scales.as_ref().map_or(1.0, |scales| scales.values()[index_of(key)]);
                *weight = scores[index_of(key)] / total * self.routing.scale * own;
            }
        });
    }
}

/// Gives the lowest key to every expert outside the `kept` best of `groups` runs.
fn keep_groups(keys: &mut [u64], swayed: impl Fn(usize) -> f32, [groups, kept]: [usize; 2]) {
    let (size, ranks) = (keys.len() / groups, &mut [0; MAX_GROUPS][..groups]);
    for (group, keys) in keys.chunks_exact_mut(size).enumerate() {
        ranks[group] = ranked(best(keys, 2).iter().map(|&key| swayed(index_of(key))).sum(), group);
    }
    ranks.sort_unstable();
    for &rank in &ranks[..groups - kept] {
        keys[index_of(rank) * size..][..size].fill(0);
    }
}
