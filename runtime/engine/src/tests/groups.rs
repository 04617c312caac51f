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
fn a_state_is_saved_where_two_prompts_part_so_that_a_third_reuses_it() {
    let (mut rig, system) = (rig(settings()), noise(1, 22));
    let prompts = [2, 3, 4].map(|seed| [&system[..], &noise(seed, 15)].concat());
    assert_eq!(prompts.map(|prompt| cached(&mut rig, "a", &prompt)), [0, 0, 20]);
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

#[test]
fn a_lists_holds_keep_only_what_is_sent_and_leave_every_pool_room_for_the_rest() {
    let (mut rig, tenant) =
        (rig(Settings { prefix_cache: None, ..settings() }), Tenant::named("a"));
    let requests = (0..9).map(|seed| request(&noise(seed, if seed == 0 { 40 } else { 3 }), 1));
    let mut admitted = rig.engine.admit(&tenant, requests.collect()).unwrap();
    // The pool of states has 8 pages, and a sequence may take 2.
    let holdable = rig.engine.holdable(&tenant, &admitted);
    assert_eq!(holdable, [[true; 3], [false; 3], [false; 3]].concat());
    (0..3).for_each(|index| admitted.hold(index, index as u128, Duration::from_secs(60)));
    let _submitted = rig.engine.submit(admitted, |_, _| true);
    while rig.turn() == Next::Now {}

    let used = rig.driver.scheduler.kv.shelves.iter().map(|shelf| shelf.used());
    assert_eq!((used.collect::<Vec<_>>(), rig.engine.stats().waiting), (vec![12, 4, 6], 0));
    let usage = rig.engine.usage();
    assert_eq!((usage.tokens, usage.fullest), (48, 0.75));
}
