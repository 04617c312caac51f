//! Stores that keep a window of rows, or one state.

use super::model::{keeps, three_groups};
use super::oracle::expected_of;
use super::*;

/// Pages of 4, a window of 6 rows, and steps of 8.
fn rig(settings: Settings) -> Rig {
    Rig::new(Model::new(three_groups(capacity::<100, 400, 4>(), 6, 8, 4), 8, 4), settings)
}

/// Checks a request's answer, and gives the tokens that the cache spared it.
fn cached(rig: &mut Rig, tenant: &str, prompt: &[u32]) -> u32 {
    let wanted = expected_of(&keeps(&rig.engine.info().capacity), &request(prompt, 3)).0;
    let client = rig.answer(tenant, request(prompt, 3));
    assert_eq!(client.events(0)[1..4], wanted);
    client.ended().unwrap().cached_tokens
}

#[test]
fn a_window_and_a_state_hold_no_more_pages_as_a_sequence_grows() {
    let mut rig = rig(Settings { prefix_cache: None, ..settings() });
    let (client, mut most) = (rig.send("a", request(&noise(1, 50), 50)), [[0; 3]; 2]);
    while rig.turn() == Next::Now {
        let shelves = &rig.driver.scheduler.kv.shelves;
        let most = &mut most[usize::from(client.tokens().len() > 1)];
        most.iter_mut().zip(shelves).for_each(|(most, shelf)| *most = shelf.used().max(*most));
    }
    // The prompt has pages for the window and two steps, and the reply for the window alone.
    assert_eq!((most, client.outcome()), ([[13, 6, 1], [25, 3, 1]], Ok(Finish::Length)));
}

#[test]
fn a_prefix_is_reused_where_a_state_was_saved_and_only_by_its_own_tenant() {
    let (mut rig, text) = (rig(settings()), noise(1, 60));
    let lengths = [("a", 30), ("a", 30), ("b", 30), ("a", 41), ("a", 50), ("a", 27)];
    let found = lengths.map(|(tenant, length)| cached(&mut rig, tenant, &text[..length]));
    assert_eq!(found, [0, 28, 0, 28, 40, 0]);
}

#[test]
fn a_wrong_stamp_in_any_group_fails_that_request_alone() {
    for layer in 1..4 {
        let mut rig = rig(settings());
        let hurt = rig.send("a", request(&noise(1, 5), 20));
        rig.turns(3);
        rig.probe.lock().pages[layer]
            .iter_mut()
            .filter(|it| it.written > 0)
            .for_each(|it| it.written -= 1);
        assert_eq!(cached(&mut rig, "b", &noise(2, 9)), 0);
        assert_eq!((hurt.outcome(), rig.engine.stats().used_pages), (Err(Failure::Stamp), 0));
    }
}
