//! Both workers on loopback, with real TLS, and peers that misbehave.

mod frozen;

use std::net::SocketAddr;
use std::process::Command;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use plimsoll_engine::{Admitted, Engine, Failure, Finish, Settings, Stats, Submitted, Tenant};
use tokio::net::TcpListener;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tonic::{Response, Status};

use super::model::{Model, capacity};
use super::*;
use crate::prefill::{Frames, serve};
use crate::proto::handoff_server::Handoff;
use crate::proto::{Released, Unwanted, Wanted};
use crate::*;

const LONG: Duration = Duration::from_secs(600);
const SHORT: Duration = Duration::from_millis(200);

/// A CA, and a certificate and key that it signed, as PEM.
fn authority() -> [Vec<u8>; 3] {
    let folder = tempfile::tempdir().unwrap();
    let common = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1";
    let own = [
        "-subj /CN=ca -keyout ca.key -out ca",
        "-subj /CN=worker -keyout key -out cert -CA ca -CAkey ca.key -addext basicConstraints=CA:FALSE",
    ];
    for own in own {
        let arguments = common.split(' ').chain(own.split(' '));
        let made = Command::new("openssl").args(arguments).current_dir(&folder).output();
        assert!(made.expect("these tests need the openssl command").status.success());
    }
    ["ca", "cert", "key"].map(|name| std::fs::read(folder.path().join(name)).unwrap())
}

static OURS: LazyLock<[Vec<u8>; 3]> = LazyLock::new(authority);
static THEIRS: LazyLock<[Vec<u8>; 3]> = LazyLock::new(authority);

fn files([ca, certificate, key]: &[Vec<u8>; 3]) -> Files<'_> {
    Files { ca, certificate, key, ticket_keys: SECRET }
}

fn worker(files: Files, role: Role, patience: Duration) -> Worker {
    let model = Model::new(capacity::<800, 1600, 16>(), 256, 4);
    let settings = Settings { prefix_cache: None, ..Settings::default() };
    let credentials = Arc::new(Credentials::new(files, role).unwrap());
    Worker {
        engine: Engine::start(Box::new(model), settings).unwrap(),
        fingerprint: "one".into(),
        credentials: Arc::new(move || credentials.clone()),
        patience,
        sockets: 64,
    }
}

async fn eventually(engine: &Engine, holds: impl Fn(Stats) -> bool) {
    for _ in 0..3_000 {
        if holds(engine.stats()) {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("never came about: {:?}", engine.stats());
}

fn submit(engine: &Engine, admitted: Admitted) -> (Submitted, UnboundedReceiver<Event>) {
    let (sender, events) = unbounded_channel();
    (engine.submit(admitted, move |_, event| sender.send(event).is_ok()), events)
}

/// The events up to the end, and the outcome.
async fn run(engine: &Engine, admitted: Admitted) -> (Vec<Event>, Result<Finish, Failure>) {
    let ((_handle, mut events), mut tokens) = (submit(engine, admitted), Vec::new());
    loop {
        match events.recv().await.unwrap() {
            Event::Ended(ended) => return (tokens, ended.outcome),
            Event::Started => {}
            token => tokens.push(token),
        }
    }
}

struct Pair {
    engines: [Engine; 2],
    prefill: Arc<Prefill>,
    decode: Arc<Decode>,
    reports: UnboundedReceiver<Result<(), Error>>,
}

impl Pair {
    /// The listener is at the tickets' address, and nothing serves it yet.
    async fn unserved(
        workers: [Worker; 2],
        lifetime: Duration,
        max_recompute: u32,
    ) -> (Pair, TcpListener) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address: SocketAddr = listener.local_addr().unwrap();
        let engines = workers.each_ref().map(|worker| worker.engine.clone());
        let ([prefill, decode], (report, reports)) = (workers, unbounded_channel());
        let decode =
            Decode::new(decode, address.port(), max_recompute, move |r| _ = report.send(r));
        (
            Pair { engines, prefill: Prefill::new(prefill, address, lifetime), decode, reports },
            listener,
        )
    }

    async fn served(workers: [Worker; 2], max_recompute: u32) -> Pair {
        let (pair, listener) = Pair::unserved(workers, LONG, max_recompute).await;
        tokio::spawn(pair.prefill.clone().serve(listener));
        pair
    }

    async fn offer(&self, prompts: &[&[u32]]) -> Offer {
        let (tenant, requests) = (Tenant::named("a"), prompts.iter().map(|p| request(p, 1)));
        let mut admitted = self.engines[0].admit(&tenant, requests.collect()).unwrap();
        let offer = self.prefill.offer(&tenant, &mut admitted);
        let (_handle, mut events) = submit(&self.engines[0], admitted);
        while events.recv().await.is_some() {}
        offer
    }

    async fn ticket(&self, prompt: &[u32]) -> String {
        self.offer(&[prompt]).await.tickets().remove(0).unwrap()
    }

    fn admit(&self, tenant: &str, prompt: &[u32], ticket: Option<&str>) -> Admitted {
        let tenant = Tenant::named(tenant);
        let claims = self.decode.claim(&tenant, [(prompt, ticket)].into_iter());
        let mut admitted = self.engines[1].admit(&tenant, vec![request(prompt, REPLY)]).unwrap();
        claims.attach(&mut admitted);
        admitted
    }

    /// Checks that the answer is right, and returns how the hand-off went.
    async fn answer(
        &mut self,
        tenant: &str,
        prompt: &[u32],
        ticket: Option<&str>,
    ) -> Result<(), Error> {
        let answer = run(&self.engines[1], self.admit(tenant, prompt, ticket)).await;
        assert_eq!(answer, (right_answer(prompt), Ok(Finish::Length)));
        self.reports.recv().await.unwrap()
    }

    async fn every_page_returns(&self) {
        for engine in &self.engines {
            eventually(engine, |stats| stats.used_pages == 0).await;
        }
    }
}

fn workers(patience: Duration) -> [Worker; 2] {
    [Role::Prefill, Role::Decode].map(|role| worker(files(&OURS), role, patience))
}

#[tokio::test]
async fn a_handed_off_prompt_gives_the_same_bits_and_nothing_is_recomputed() {
    let mut pair = Pair::served(workers(LONG), 0).await;
    for length in [1, 15, 16, 17, 783] {
        let prompt = Random::new(length).tokens(length as usize);
        let ticket = pair.ticket(&prompt).await;
        assert_eq!(pair.answer("a", &prompt, Some(&ticket)).await, Ok(()));
    }
    pair.every_page_returns().await;
    let stats = pair.engines[1].stats();
    assert_eq!((stats.imported_tokens, stats.recomputed_tokens), (14 + 15 + 16 + 782, 0));
}

#[tokio::test]
async fn a_ticket_works_once() {
    let (mut pair, prompt) = (Pair::served(workers(LONG), 99).await, Random::new(1).tokens(40));
    let ticket = pair.ticket(&prompt).await;
    assert_eq!(pair.answer("a", &prompt, Some(&ticket)).await, Ok(()));
    assert_eq!(pair.answer("a", &prompt, Some(&ticket)).await, Err(Error::Gone));
    pair.every_page_returns().await;
}

#[tokio::test]
async fn an_invalid_ticket_makes_no_connection_and_its_pages_expire() {
    let (prompt, workers) = (Random::new(1).tokens(40), workers(LONG));
    let stranger = Worker { fingerprint: "two".into(), ..workers[0].clone() };
    let elsewhere = Prefill::new(workers[0].clone(), "127.0.0.1:0".parse().unwrap(), SHORT);
    let (mut pair, listener) = Pair::unserved(workers, SHORT, 99).await;
    let address = listener.local_addr().unwrap();

    let ticket = pair.ticket(&prompt).await;
    let forged = format!("{}{}", &ticket[..118], "0".repeat(128));
    assert_eq!(pair.answer("a", &prompt, Some(&forged)).await, Err(Error::InvalidTicket));
    assert_eq!(pair.answer("b", &prompt, Some(&ticket)).await, Err(Error::InvalidTicket));
    assert_eq!(pair.answer("a", &prompt[1..], Some(&ticket)).await, Err(Error::InvalidTicket));
    assert_eq!(pair.answer("a", &prompt, None).await, Err(Error::NoTicket));
    tokio::time::sleep(SHORT).await;
    assert_eq!(pair.answer("a", &prompt, Some(&ticket)).await, Err(Error::Expired));

    pair.prefill = Prefill::new(stranger, address, SHORT);
    let ticket = pair.ticket(&prompt).await;
    assert_eq!(pair.answer("a", &prompt, Some(&ticket)).await, Err(Error::OtherBuild));
    pair.prefill = elsewhere;
    let ticket = pair.ticket(&prompt).await;
    let refused = pair.answer("a", &prompt, Some(&ticket)).await;
    assert!(matches!(refused, Err(Error::OtherPort | Error::Expired)), "{refused:?}");

    pair.every_page_returns().await;
    assert!(tokio::time::timeout(Duration::ZERO, listener.accept()).await.is_err());
}

/// A prefill worker with a good certificate, whose frames are damaged, or stop coming.
struct Faulty(Arc<Prefill>, Option<Damage>);

#[tonic::async_trait]
impl Handoff for Faulty {
    type PullStream = Frames;

    async fn pull(&self, wanted: tonic::Request<Wanted>) -> Result<Response<Frames>, Status> {
        let mut frames: Vec<Frame> = self.0.pull(wanted).await?.into_inner().try_collect().await?;
        self.1.unwrap_or(Damage::Short).apply(&mut frames, &mut Random::new(1));
        let frames = stream::iter(frames).map(Ok);
        Ok(Response::new(if self.1.is_some() {
            frames.boxed()
        } else {
            frames.chain(stream::pending()).boxed()
        }))
    }

    async fn release(&self, holds: tonic::Request<Unwanted>) -> Result<Response<Released>, Status> {
        self.0.release(holds).await
    }
}

#[tokio::test]
async fn a_damaged_or_stalled_transfer_is_recomputed_or_refused_and_never_read() {
    use Error::*;
    let errors = [Short, Short, Misplaced, Misplaced, Corrupt, Misplaced, Corrupt, Corrupt];
    let prompt = Random::new(1).tokens(70);
    for (damage, error) in DAMAGES.map(Some).into_iter().zip(errors).chain([(None, Stalled)]) {
        for limit in [69, 68] {
            let (patience, lifetime) = damage.map_or((SHORT, 75 * SHORT), |_| (LONG, LONG));
            // Only decode is impatient, or a busy machine could make prefill give up first.
            let mut workers = workers(LONG);
            workers[1].patience = patience;
            let faulty = workers[0].clone();
            let (mut pair, listener) = Pair::unserved(workers, lifetime, limit).await;
            tokio::spawn(serve(faulty, listener, Arc::new(Faulty(pair.prefill.clone(), damage))));
            let ticket = pair.ticket(&prompt).await;
            if limit == 69 {
                assert_eq!(
                    pair.answer("a", &prompt, Some(&ticket)).await,
                    Err(error),
                    "{damage:?}"
                );
            } else {
                let refused = run(&pair.engines[1], pair.admit("a", &prompt, Some(&ticket))).await;
                let failure = Failure::HandOff { tokens: 69, limit, interrupted: true };
                assert_eq!(refused, (Vec::new(), Err(failure)), "{damage:?}");
            }
            pair.every_page_returns().await;
            assert_eq!(pair.engines[1].stats().imported_tokens, 0);
        }
    }
}

#[tokio::test]
async fn a_decode_worker_that_stops_reading_does_not_keep_the_pages() {
    let (pair, _listener) = Pair::unserved(workers(SHORT), LONG, 0).await;
    let prompt = Random::new(1).tokens(70);
    let subject = crate::ticket::Subject::of("a", &prompt).0.to_vec().into();
    let wanted = Wanted { ticket: pair.ticket(&prompt).await, subject, first_row: 0, end_row: 69 };
    eventually(&pair.engines[0], |stats| stats.held == 1).await;
    let _unread = pair.prefill.pull(tonic::Request::new(wanted)).await.unwrap();
    pair.every_page_returns().await;
}

#[tokio::test]
async fn a_client_that_leaves_at_any_stage_frees_the_pages_long_before_they_expire() {
    let (pair, prompt) = (Pair::served(workers(LONG), 0).await, Random::new(1).tokens(70));
    for stage in ["before the ticket", "before decode's queue", "in decode"] {
        let offer = pair.offer(&[&prompt]).await;
        eventually(&pair.engines[0], |stats| stats.held == 1).await;
        if stage == "before the ticket" {
            drop(offer);
        } else {
            let admitted = pair.admit("a", &prompt, offer.tickets()[0].as_deref());
            drop((stage == "in decode").then(|| submit(&pair.engines[1], admitted)));
        }
        pair.every_page_returns().await;
    }
}

#[tokio::test]
async fn a_tenants_tickets_are_found_in_any_bytes_however_cut_and_no_other_tenants() {
    let pair = Pair::served(workers(LONG), 0).await;
    // This ticket and the first below stay held.
    pair.ticket(&[1, 2]).await;
    for (tenant, piece) in [("b", 17), ("a", 1), ("a", 783)] {
        let body = format!("{{not JSON: [\"{}\"", pair.ticket(&[3, 4]).await);
        let mut sightings = Sightings::new(pair.decode.clone(), tenant.into());
        body.as_bytes().chunks(piece).for_each(|bytes| sightings.scan(bytes));
        drop(sightings);
        assert_eq!(pair.decode.is_quiet(), tenant == "b");
        eventually(&pair.engines[0], |stats| stats.held == 2 && pair.decode.is_quiet()).await;
    }
}

#[tokio::test]
async fn a_list_of_prompts_that_overflows_the_pool_does_not_wait_for_its_own_holds() {
    let pair = Pair::served(workers(LONG), 0).await;
    let prompts = [1, 2, 3, 4, 5].map(|seed| Random::new(seed).tokens(390));
    let tickets = pair.offer(&prompts.each_ref().map(Vec::as_slice)).await.tickets();
    assert_eq!(
        tickets.iter().map(Option::is_some).collect::<Vec<_>>(),
        [true, false, false, false, false]
    );
}

#[tokio::test]
async fn each_end_refuses_a_peer_that_its_ca_did_not_sign() {
    let both = [&OURS[0][..], &THEIRS[0]].concat();
    let stranger = Files { ca: &both, ..files(&THEIRS) };
    for [prefill, decode] in [[stranger, files(&OURS)], [files(&OURS), stranger]] {
        let workers = [worker(prefill, Role::Prefill, LONG), worker(decode, Role::Decode, LONG)];
        let (mut pair, prompt) = (Pair::served(workers, 99).await, Random::new(1).tokens(40));
        let ticket = pair.ticket(&prompt).await;
        assert_eq!(pair.answer("a", &prompt, Some(&ticket)).await, Err(Error::Unreachable));
    }
}

#[test]
fn credentials_that_could_never_work_are_refused_at_once() {
    let ours = files(&OURS);
    let cases = [
        (Files { ca: b"", ..ours }, "CA is not in PEM form"),
        (Files { key: ours.certificate, ..ours }, "key is not in PEM form"),
        (Files { key: &THEIRS[2], ..ours }, "key does not go with the certificate"),
        (Files { ca: &THEIRS[0], ..ours }, "would be refused by a peer"),
    ];
    for (files, complaint) in cases {
        for role in [Role::Prefill, Role::Decode] {
            let message = Credentials::new(files, role).err().unwrap().to_string();
            assert!(message.contains(complaint), "{message}");
        }
    }
}
