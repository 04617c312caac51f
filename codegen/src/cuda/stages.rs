//! Splits layers over the devices of a pipeline.

use std::ops::Range;

/// Cuts the layers into `devices` runs, none empty, so that the heaviest is as light as can be.
/// The first device also carries `first_extra` bytes and the last `last_extra`. There are at least
/// as many layers as devices.
pub fn balanced_stages(
    layer_bytes: &[u64],
    first_extra: u64,
    last_extra: u64,
    devices: usize,
) -> Vec<Range<usize>> {
    let mut costs: Vec<u128> = layer_bytes.iter().map(|&bytes| bytes.into()).collect();
    costs[0] += u128::from(first_extra);
    costs[layer_bytes.len() - 1] += u128::from(last_extra);
    let heaviest = |stages: &[Range<usize>]| {
        stages.iter().map(|stage| costs[stage.clone()].iter().sum::<u128>()).max().unwrap_or(0)
    };
    let (mut low, mut high) = (0, costs.iter().sum::<u128>());
    while low < high {
        let limit = low.midpoint(high);
        if heaviest(&fill(&costs, devices, limit)) <= limit {
            high = limit;
        } else {
            low = limit + 1;
        }
    }
    fill(&costs, devices, high)
}

/// Gives each device in turn as many layers as `limit` allows, and the last one the rest.
fn fill(costs: &[u128], devices: usize, limit: u128) -> Vec<Range<usize>> {
    let mut start = 0;
    let stage = |later_devices: usize| {
        let (mut end, mut load) = (start + 1, costs[start]);
        while end < costs.len() - later_devices
            && (later_devices == 0 || load + costs[end] <= limit)
        {
            load += costs[end];
            end += 1;
        }
        std::mem::replace(&mut start, end)..end
    };
    (0..devices).rev().map(stage).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stages_are_balanced_and_never_empty() {
        assert_eq!(balanced_stages(&[1; 6], 0, 0, 3), [0..2, 2..4, 4..6]);
        assert_eq!(balanced_stages(&[1; 6], 3, 0, 3), [0..1, 1..5, 5..6]);
        assert_eq!(balanced_stages(&[1, 1, 90], 0, 9, 3), [0..1, 1..2, 2..3]);
        assert_eq!(balanced_stages(&[u64::MAX; 2], 1, 1, 2), [0..1, 1..2]);
    }
}
