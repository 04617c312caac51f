//! Layers split over several devices.

use plimsoll_capacity::Devices;
use plimsoll_engine::backend::Depth;
use plimsoll_engine::step::StepOutput;

use crate::support::{Roomy, Sequence, family, isolated, load, run, selftest, small, step};

/// Prefill, mixed and decode steps of three sequences, all in flight together. One span lies.
fn outputs<D: Devices>(name: &str) -> Vec<StepOutput> {
    let backend = &mut *load(&family(name), small::<D>());
    assert!(
        selftest(backend, &family(name), Depth::StartUp)
            .unwrap()
            .iter()
            .all(|check| check.passed())
    );
    let [mut a, mut b, mut c] = [0, 1, 2].map(|slot| Sequence::new(slot, 16 * slot));
    let mut liar = Sequence { position: 20, ..Sequence::new(3, 48) };
    let steps = [
        step([(&mut a, 140)]),
        step([(&mut b, 17)]),
        step([(&mut c, 1), (&mut a, 33)]),
        step([(&mut b, 0)]),
        step([(&mut a, 0), (&mut c, 45), (&mut liar, 1)]),
        step([(&mut a, 0), (&mut b, 0), (&mut c, 0)]),
        step([(&mut c, 0)]),
        step([(&mut c, 0)]),
    ];
    let mut outputs = run(backend, &steps);
    assert_eq!(outputs[4].bad_stamps.pop(), Some(true));
    outputs[4].samples.pop();
    assert!(outputs.iter().all(|output| !output.bad_stamps.contains(&true)));
    assert!(outputs.iter().flat_map(|output| &output.samples).all(|sample| sample.token.is_some()));
    outputs
}

#[test]
fn two_and_three_devices_give_the_bits_of_one() {
    isolated(&[("GPU_SIM_DEVICES", "3")], || {
        // GLM's selections cross devices; Qwen2's tied table is on the first and on the last.
        for name in ["glm_moe_dsa", "qwen2"] {
            let one = outputs::<Roomy>(name);
            assert!(outputs::<(Roomy, Roomy)>(name) == one, "{name} on two");
            assert!(outputs::<(Roomy, (Roomy, Roomy))>(name) == one, "{name} on three");
        }
    });
}
