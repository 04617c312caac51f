use plimsoll_capacity::Share;

use super::model::VOCAB;
use super::*;

fn refusal(rig: &Rig, request: Request) -> Option<Rejection> {
    rig.engine.admit(&Tenant::named("a"), vec![request]).err()
}

fn limited(name: &str, running: u32, queued: u32) -> Tenant {
    let limits = TenantLimits { running: Some(running), queued: Some(queued), kv_share: None };
    Tenant { limits, ..Tenant::named(name) }
}

fn try_one(rig: &Rig, tenant: &Tenant) -> Result<Client, Rejection> {
    rig.try_send(tenant, vec![request(&[1], 10)], usize::MAX)
}

#[test]
fn one_token_over_the_window_is_refused_with_both_numbers() {
    let rig = Rig::new(model(), settings());
    assert_eq!(refusal(&rig, request(&noise(1, 83), 17)), None);
    let message = refusal(&rig, request(&noise(1, 83), 18)).unwrap().to_string();
    assert!(["83", "18", "101", "100"].iter().all(|number| message.contains(number)), "{message}");
    assert!(refusal(&rig, request(&[1], u32::MAX)).is_some());
    assert_eq!(refusal(&rig, request(&[], 1)), Some(Rejection::EmptyPrompt { index: 0 }));
}

#[test]
fn a_value_that_a_device_could_not_use_is_refused_by_name() {
    let rig = Rig::new(model(), settings());
    type Change = fn(&mut Request);
    let cases: [(&str, Change); 11] = [
        ("prompt", |r| r.prompt = [1, VOCAB].into()),
        ("stop_token_ids", |r| r.stop_tokens = vec![u32::MAX]),
        ("logit_bias", |r| r.sampling.logit_bias = vec![(VOCAB, 1.0)]),
        ("logit_bias", |r| r.sampling.logit_bias = vec![(1, f32::NAN)]),
        ("logit_bias", |r| r.sampling.logit_bias = vec![(1, 1.0), (2, 1.0), (1, 2.0)]),
        ("temperature", |r| r.sampling.temperature = f32::INFINITY),
        ("top_p", |r| r.sampling.top_p = f32::NAN),
        ("min_p", |r| r.sampling.min_p = 1.01),
        ("repetition_penalty", |r| r.sampling.repetition_penalty = 0.0),
        ("frequency_penalty", |r| r.sampling.frequency_penalty = f32::MAX),
        ("logprobs", |r| r.logprobs = Some(21)),
    ];
    for (param, change) in cases {
        let mut bad = request(&[1], 1);
        change(&mut bad);
        assert_eq!(refusal(&rig, bad).and_then(|rejection| rejection.param()), Some(param));
    }
}

#[test]
fn a_requests_choices_are_admitted_together_or_not_at_all() {
    let mut rig = Rig::new(model(), settings());
    let tenant = limited("a", 1, 0);
    let refused = rig.try_send(&tenant, vec![request(&[1], 1), request(&[1], 100)], usize::MAX);
    assert!(matches!(refused, Err(Rejection::OverWindow { index: 1, .. })));
    let five = rig.try_send(&tenant, (0..5).map(|_| request(&[1], 2)).collect(), usize::MAX);
    rig.settle();
    assert_eq!(five.unwrap().events(4).len(), 4);
    assert_eq!(rig.probe.lock().steps, vec![vec![1]; 10]);
}

#[test]
fn a_tenants_queue_limit_refuses_only_that_tenant_and_only_while_it_is_full() {
    let mut rig = Rig::new(model(), settings());
    let tenant = limited("a", 1, 2);
    for turns in [0, 1] {
        let _clients = [(); 3].map(|()| try_one(&rig, &tenant).unwrap());
        rig.turns(turns);
        assert_eq!(try_one(&rig, &tenant).err(), Some(Rejection::TenantQueueFull { limit: 2 }));
        assert!(try_one(&rig, &limited("b", 1, 0)).is_ok());
        rig.settle();
    }
}

#[test]
fn the_queues_limits_are_exact_whatever_its_requests_wait_for() {
    let rows = || (Model::new(capacity::<100, 4000, 16>(), 8, 8), 99, 1);
    let pages = || (Model::new(capacity::<100, 112, 16>(), 256, 8), 60, 40);
    let batch = || (Model::new(capacity::<100, 4000, 16>(), 256, 1), 1, 40);
    for shortage in [rows, pages, batch] {
        for (own, all, limit) in [(2, 99, 2), (99, 2, 2), (0, 99, 0), (99, 0, 0)] {
            // All at once, and then one a step.
            for turns in [0, 1] {
                let (model, prompt, reply) = shortage();
                let mut rig = Rig::new(model, Settings { max_queued: all, ..settings() });
                let mut clients = Vec::new();
                for seed in 0..7 {
                    let requests = vec![request(&noise(seed, prompt), reply)];
                    clients.push(rig.try_send(&limited("a", 99, own), requests, usize::MAX));
                    rig.turns(turns);
                }
                rig.turn();
                assert_eq!((rig.engine.stats().running, rig.engine.stats().waiting), (1, limit));
                rig.settle();
                let answered =
                    |it: &Result<Client, _>| it.as_ref().is_ok_and(|it| it.outcome().is_ok());
                let expected: Vec<_> = (0..7).map(|place| place <= limit).collect();
                assert_eq!(clients.iter().map(answered).collect::<Vec<_>>(), expected);
            }
        }
    }
}

#[test]
fn a_tenant_that_may_queue_nothing_is_served_all_that_can_start_at_once() {
    let mut model = model();
    model.info.in_flight = 3;
    let (mut rig, tenant) = (Rig::new(model, settings()), limited("a", 3, 0));
    let mut clients = [(); 3].map(|()| try_one(&rig, &tenant).unwrap());
    rig.turns(2);
    // It ends with a step in flight, and the next follows at once.
    clients[0].handle = None;
    rig.turn();
    assert_eq!((clients[0].outcome(), rig.engine.stats().running), (Ok(Finish::Cancelled), 3));
    clients[0] = try_one(&rig, &tenant).unwrap();
    rig.settle();
    assert!(clients.iter().all(|client| client.outcome() == Ok(Finish::Length)));
}

#[test]
fn dropping_an_admitted_request_gives_its_place_back() {
    let rig = Rig::new(model(), settings());
    let admit = || rig.engine.admit(&limited("a", 1, 0), vec![request(&[1], 1)]);
    let first = admit().unwrap();
    assert!(admit().is_err());
    drop(first);
    assert!(admit().is_ok());
}

#[test]
fn a_keys_limits_can_lower_the_specs_but_not_raise_them() {
    let tenant = TenantLimits { running: Some(2), ..TenantLimits::default() };
    for (own, running) in [(1, 1), (3, 2)] {
        let mut rig = Rig::new(model(), Settings { tenant, ..settings() });
        let _clients = [(); 4].map(|()| try_one(&rig, &limited("a", own, 9)).unwrap());
        rig.turn();
        assert_eq!(rig.engine.stats().running, running);
    }
}

#[test]
fn a_share_below_the_window_refuses_what_could_never_run_and_finishes_what_had_begun() {
    let mut rig = Rig::new(model(), settings());
    let begun = rig.send("a", request(&noise(1, 20), 80));
    rig.turn();
    let limits = TenantLimits { kv_share: Some(Share(1_000)), ..TenantLimits::default() };
    let lowered = Tenant { limits, ..Tenant::named("a") };
    assert_eq!(rig.engine.window(&lowered), 32);
    let refused = rig.try_send(&lowered, vec![request(&noise(1, 20), 13)], usize::MAX);
    assert!(matches!(refused, Err(Rejection::OverShare { share: 32, .. })));
    let small = rig.try_send(&lowered, vec![request(&noise(2, 20), 12)], usize::MAX).unwrap();
    rig.settle();
    assert_eq!((begun.outcome(), small.outcome()), (Ok(Finish::Length), Ok(Finish::Length)));
}

#[test]
fn a_request_times_out_only_before_it_has_started() {
    let timeout = Duration::from_secs(1);
    let mut rig = Rig::new(model(), Settings { queue_timeout: timeout, ..settings() });
    let tenant = limited("a", 1, 9);
    let pair = rig.try_send(&tenant, vec![request(&[1], 9), request(&[2], 9)], usize::MAX).unwrap();
    let behind = try_one(&rig, &tenant).unwrap();
    rig.turn();
    rig.wait(2 * timeout);
    rig.settle();
    assert_eq!((behind.events(0).len(), behind.outcome()), (1, Err(Failure::QueueTimeout)));
    assert_eq!(pair.events(1).len(), 11);
}

#[test]
fn a_backend_that_allocated_other_than_was_proved_is_refused() {
    let mut model = model();
    model.info.allocated[0].pool -= 1;
    let started = Engine::start(Box::new(model), settings());
    assert!(matches!(started, Err(StartError::NotAsProved { .. })));
}
