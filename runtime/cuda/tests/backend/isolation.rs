//! Stamps, unwritten rows, large offsets and steps that break the rules.

use plimsoll_engine::backend::{Backend, Fill};
use plimsoll_engine::step::{PageRef, Step, StepOutput};

use crate::support::{Roomy, Sequence, capacity, family, isolated, load, run, small, step};

/// A prompt, and then two tokens that the backend chose.
fn answer(backend: &mut dyn Backend, mut sequence: Sequence) -> Vec<StepOutput> {
    let outputs = run(backend, &[141, 0, 0].map(|rows| step([(&mut sequence, rows)])));
    assert!(
        outputs
            .iter()
            .all(|output| output.bad_stamps == [false] && output.samples[0].token.is_some())
    );
    outputs
}

fn exported(backend: &mut dyn Backend, pages: &[PageRef], rows: usize) -> Vec<Vec<u8>> {
    let row_bytes = backend.info().row_bytes.clone();
    let export = |(layer, row_bytes): (usize, usize)| {
        let mut data = vec![0; rows * row_bytes];
        backend.export(pages, layer, rows, &mut data).unwrap();
        data
    };
    row_bytes.into_iter().enumerate().map(export).collect()
}

#[test]
fn a_span_with_a_wrong_stamp_fails_alone_and_writes_nothing() {
    for name in ["llama", "glm_moe_dsa"] {
        let backend = &mut *load(&family(name), small::<Roomy>());
        let mut owner = Sequence::new(0, 0);
        run(backend, &[step([(&mut owner, 50)])]);
        let before = exported(backend, &owner.pages, 50);
        let alone = run(backend, &[step([(&mut Sequence::new(1, 16), 17)])]).remove(0);

        let stale = owner.pages.iter().map(|page| PageRef { generation: 1, ..*page }).collect();
        let intruders = [
            Sequence { pages: stale, ..owner.clone() },
            // The incident: a claim to rows that were never written.
            Sequence { position: 70, ..owner.clone() },
            // A write over rows that are there.
            Sequence { position: 3, ..owner.clone() },
        ];
        let cases =
            intruders.iter().flat_map(|intruder| [(intruder.clone(), 1), (intruder.clone(), 40)]);
        for ((mut intruder, rows), first) in cases.zip((32..).step_by(16)) {
            let both = step([(&mut intruder, rows), (&mut Sequence::new(1, first), 17)]);
            let output = run(backend, &[both]).remove(0);
            assert_eq!(output.bad_stamps, [true, false], "{name}");
            assert_eq!(output.samples[1], alone.samples[0], "{name}");
            assert!(exported(backend, &owner.pages, 50) == before, "{name}");
        }
        assert_eq!(run(backend, &[step([(&mut owner, 1)])])[0].bad_stamps, [false], "{name}");
    }
}

#[test]
fn nan_in_unwritten_rows_changes_no_bit() {
    for name in ["llama", "glm_moe_dsa"] {
        let backend = &mut *load(&family(name), small::<Roomy>());
        let poisoned = Sequence::new(0, 16);
        backend.scrub(0, &poisoned.pages, Fill::NaN).unwrap();
        assert_eq!(answer(backend, poisoned), answer(backend, Sequence::new(0, 0)), "{name}");
    }
}

#[test]
fn imported_rows_continue_as_computed_ones_do() {
    let backend = &mut *load(&family("glm_moe_dsa"), small::<Roomy>());
    let mut computed = Sequence::new(0, 0);
    run(backend, &[step([(&mut computed, 83)])]);
    let mut imported = Sequence { position: 83, ..Sequence::new(0, 16) };
    for (layer, data) in exported(backend, &computed.pages, 83).iter().enumerate() {
        backend.import(&imported.pages, layer, 83, data).unwrap();
    }
    let outputs = run(backend, &[step([(&mut computed, 1)]), step([(&mut imported, 1)])]);
    assert_eq!(outputs[0].bad_stamps, [false]);
    assert_eq!(outputs[0], outputs[1]);
}

#[test]
fn pages_past_two_to_the_32_elements_give_the_same_bits() {
    // A page of one layer has 2^11 elements, so these lie past 2^31 and past 2^32 within a layer.
    const FAR: [u32; 2] = [1 << 20, 1 << 21];
    isolated(&[], || {
        let backend =
            &mut *load(&family("llama"), capacity::<1024, { 16 * ((1 << 21) + 16) }, 16, Roomy>());
        assert_eq!(16 * backend.info().row_bytes[0] / 2, 1 << 11);
        // A narrow offset would wrap round to these pages, which hold another sequence.
        let other = Sequence::new(1, 0);
        answer(backend, other.clone());
        let before = exported(backend, &other.pages, 143);
        let near = Sequence::new(0, 16);
        let wanted = (answer(backend, near.clone()), exported(backend, &near.pages, 143));
        for far in FAR.map(|first| Sequence::new(0, first)) {
            assert!((answer(backend, far.clone()), exported(backend, &far.pages, 143)) == wanted);
            backend.scrub(0, &far.pages, Fill::NaN).unwrap();
        }
        assert!(exported(backend, &other.pages, 143) == before);
    });
}

#[test]
fn a_step_that_would_reach_outside_a_buffer_is_refused() {
    let backend = &mut *load(&family("llama"), small::<Roomy>());
    type Breakage = fn(&mut Step);
    let breakages: [(&str, Breakage); 9] = [
        ("vocabulary", |step| step.tokens[0] = 416),
        ("outside the pool", |step| step.pages[1].id = 1 << 20),
        ("window", |step| step.spans[0].position = 1_008),
        ("lacks pages", |step| step.spans[0].position = 16),
        ("discard", |step| step.spans[0].discard = 1),
        ("slot", |step| step.spans[0].slot = 64),
        ("cover", |step| step.tokens.push(0)),
        ("sample", |step| step.samples[0].mask = Some(0)),
        ("one row", |step| step.samples.push(step.samples[0].clone())),
    ];
    for (cause, breakage) in breakages {
        let mut broken = step([(&mut Sequence::new(0, 0), 17)]);
        breakage(&mut broken);
        let fault = backend.submit(&broken).unwrap_err();
        assert!(fault.0.contains(cause), "{fault}");
    }
    answer(backend, Sequence::new(0, 0));
}
