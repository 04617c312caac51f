//! A prefill worker that accepts connections and says nothing, beside one that works.

use super::*;

/// Three times decode's batch, and more than its pool holds.
const BACKLOG: u64 = 12;

type Waiting = Vec<(Submitted, UnboundedReceiver<Event>)>;

fn prompt(seed: u64) -> Vec<u32> {
    Random::new(seed).tokens(130)
}

/// Sends decode a backlog of tickets from a worker that nothing serves, and waits until all of
/// them have given up their pages.
async fn backlog() -> (Pair, TcpListener, Waiting) {
    let mut workers = workers(LONG);
    let roomy = Model::new(capacity::<800, 3200, 16>(), 256, 4);
    workers[0].engine = Engine::start(Box::new(roomy), Settings::default()).unwrap();
    let (pair, frozen) = Pair::unserved(workers, LONG, 0).await;
    let mut waiting = Vec::new();
    for prompt in (0..BACKLOG).map(prompt) {
        let ticket = pair.ticket(&prompt).await;
        waiting.push(submit(&pair.engines[1], pair.admit("a", &prompt, Some(&ticket))));
    }
    eventually(&pair.engines[1], |stats| (stats.waiting, stats.used_pages) == (BACKLOG, 0)).await;
    (pair, frozen, waiting)
}

#[tokio::test]
async fn it_delays_only_its_own_tickets_and_they_are_answered_when_it_thaws() {
    let (mut pair, frozen, waiting) = backlog().await;
    let port = frozen.local_addr().unwrap().port();
    let listener = TcpListener::bind(("127.0.0.2", port)).await.unwrap();
    let healthy = worker(files(&OURS), Role::Prefill, LONG);
    let healthy =
        (healthy.engine.clone(), Prefill::new(healthy, listener.local_addr().unwrap(), LONG));
    tokio::spawn(healthy.1.clone().serve(listener));
    let thawing = std::mem::replace(&mut pair.prefill, healthy.1);
    let engine = std::mem::replace(&mut pair.engines[0], healthy.0);
    let ticket = pair.ticket(&prompt(99)).await;
    assert_eq!(pair.answer("a", &prompt(99), Some(&ticket)).await, Ok(()));

    pair.engines[0] = engine;
    tokio::spawn(thawing.serve(frozen));
    for (seed, (_handle, mut events)) in (0..).zip(waiting) {
        let mut all = Vec::new();
        while events.recv_many(&mut all, 99).await > 0 {}
        assert_eq!(all[1..all.len() - 1], right_answer(&prompt(seed)));
    }
    pair.every_page_returns().await;
    assert_eq!(pair.engines[1].stats().imported_tokens, (BACKLOG + 1) * 129);
}

#[tokio::test]
async fn pulls_for_requests_that_have_gone_are_dropped_and_their_pages_freed() {
    let (mut pair, frozen, waiting) = backlog().await;
    drop(waiting);
    for _ in 0..BACKLOG {
        assert_eq!(pair.reports.recv().await, Some(Err(Error::Gone)));
    }
    tokio::spawn(pair.prefill.clone().serve(frozen));
    pair.every_page_returns().await;
}

#[tokio::test]
async fn a_request_that_has_given_up_its_pages_asks_for_a_retry_if_the_worker_dies() {
    let (pair, frozen, waiting) = backlog().await;
    drop(frozen);
    for (_handle, mut events) in waiting {
        let Some(Event::Ended(ended)) = events.recv().await else { panic!("it started") };
        assert_eq!(
            ended.outcome,
            Err(Failure::HandOff { tokens: 129, limit: 0, interrupted: true })
        );
    }
    eventually(&pair.engines[1], |stats| stats.waiting + stats.used_pages == 0).await;
}
