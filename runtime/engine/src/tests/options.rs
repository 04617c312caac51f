//! What a caller can set between admission and submission, and the flushing of a cache.

use std::sync::mpsc;

use super::*;

/// Submits one sequence after `set`. Its events arrive with `label`.
fn send(
    rig: &Rig,
    (tenant, label): (&Tenant, i64),
    request: Request,
    set: impl FnOnce(&mut Admitted),
    events: &mpsc::Sender<(i64, Event)>,
) -> Submitted {
    let (mut admitted, events) = (rig.engine.admit(tenant, vec![request]).unwrap(), events.clone());
    set(&mut admitted);
    rig.engine.submit(admitted, move |_, event| events.send((label, event)).is_ok())
}

/// The order in which requests start, when each is given as its tenant and its priority.
fn starts(requests: &[(&str, i64)]) -> Vec<i64> {
    let (mut rig, (sender, events)) = (Rig::new(model(), settings()), mpsc::channel());
    let limits = TenantLimits { running: Some(1), ..TenantLimits::default() };
    let submit = |(label, &(name, priority)): (i64, &(&str, i64))| {
        let tenant = Tenant { name: name.into(), limits };
        send(&rig, (&tenant, label), request(&[1], 2), |it| it.set_priority(priority), &sender)
    };
    let _handles: Vec<_> = (0..).zip(requests).map(submit).collect();
    rig.settle();
    events.try_iter().filter(|(_, event)| *event == Event::Started).map(|it| it.0).collect()
}

#[test]
fn priority_orders_a_tenants_own_requests_and_no_others() {
    assert_eq!(starts(&[("a", 5), ("a", 0), ("a", i64::MIN), ("a", 0)]), [2, 1, 3, 0]);
    assert_eq!(starts(&[("a", 5), ("b", i64::MIN)]), [0, 1]);
}

#[test]
fn no_stop_token_is_chosen_before_the_least_length_and_one_is_just_after() {
    for (in_flight, least) in [(1, 0), (1, 1), (1, 17), (2, 17)] {
        let mut model = model();
        model.info.in_flight = in_flight;
        let (mut rig, (sender, events)) = (Rig::new(model, settings()), mpsc::channel());
        let sampling = Sampling { logit_bias: vec![(7, 1e6)], ..Sampling::default() };
        let eager = Request { stop_tokens: vec![9, 7], sampling, ..request(&[1], 30) };
        let tenant = Tenant::named("a");
        let _handle = send(&rig, (&tenant, 0), eager, |it| it.set_min_tokens(least), &sender);
        rig.settle();
        let id = |(_, event)| if let Event::Token(token) = event { Some(token.id) } else { None };
        let reply: Vec<u32> = events.try_iter().filter_map(id).collect();
        assert_eq!((reply.len(), reply.last()), (least as usize + 1, Some(&7)));
    }
}

#[test]
fn a_flush_empties_one_tenants_cache_with_what_it_is_using() {
    let mut rig = Rig::new(model(), settings());
    let cached = |rig: &mut Rig, tenant, seed| {
        rig.answer(tenant, request(&noise(seed, 40), 1)).ended().unwrap().cached_tokens
    };
    assert_eq!([cached(&mut rig, "a", 1), cached(&mut rig, "b", 1)], [0, 0]);
    let _running = rig.send("a", request(&noise(2, 40), 9));
    rig.turns(4);
    ["a", "unknown"].iter().for_each(|name| rig.engine.flush_cache(&Tenant::named(name)));
    rig.settle();
    assert_eq!([("a", 1), ("a", 2), ("b", 1)].map(|(t, s)| cached(&mut rig, t, s)), [0, 0, 32]);
}
