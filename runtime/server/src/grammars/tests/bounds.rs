//! Each limit, and what happens at it.

use serde_json::{Map, json};

use super::*;

fn patterns(patterns: impl Iterator<Item = String>) -> Value {
    json!({"type": "string", "allOf": patterns.map(|it| json!({"pattern": it})).collect::<Value>()})
}

/// llguidance takes one step for it, which doubles in time and memory with each pattern.
fn explosive() -> Value {
    patterns((10..50).map(|n| format!("a{n}")))
}

/// The same, further into a string than compiling looks.
fn buried() -> (Value, String) {
    let schema = patterns((10..50).map(|n| format!("^([0-9]*|[0-9]{{900}}cc.*a{n}.*)$")));
    (schema, format!("\"{}cc", "7".repeat(900)))
}

fn optional(count: usize) -> Value {
    let properties = (0..count).map(|n| (format!("k{n}"), json!({"type": "integer"})));
    let properties: Map<_, _> = properties.collect();
    json!({"type": "object", "properties": properties, "additionalProperties": false})
}

fn says<T>(outcome: Result<T, Refusal>, kind: fn(String) -> Refusal, words: &str) -> bool {
    let Err(refusal) = outcome else { panic!("it was not refused for {words}") };
    let is_kind = std::mem::discriminant(&refusal) == std::mem::discriminant(&kind(String::new()));
    println!("{refusal:?}");
    is_kind && refusal.to_string().contains(words)
}

#[tokio::test]
async fn a_wide_schema_is_enforced_to_its_end() {
    let rig = Rig::new(limits());
    let nested = json!({"type": "array", "items": optional(500), "minItems": 1, "maxItems": 1});
    let compiled = rig.compile("a", &nested).await.unwrap();
    assert_eq!(rig.permits(&compiled, r#"[{"k0":1,"k499":2}]"#).await, Ok(true));
    assert_eq!(rig.permits(&compiled, r#"[{"k499":1,"k0":2}]"#).await, Ok(false));
}

#[tokio::test]
async fn a_costly_schema_is_refused_before_any_token_by_its_limits_name() {
    let rig = Rig::new(limits());
    let late = patterns((10..24).map(|n| format!("^xxxxxxxx(cc.*a{n}.*)?$")));
    for (schema, limit) in [
        (explosive(), "128 MiB of memory for compiling"),
        (json!({"properties": {"a": late}}), "200000 lexer steps for one character"),
        (json!({"const": vec![0; 70_000]}), "65524 symbols"),
        (json!({"pattern": "(?i)".to_owned() + &r"\p{Any}".repeat(33)}), "32 Unicode classes"),
        (
            json!({"allOf": vec![json!({"enum": (0..999).collect::<Value>()}); 99]}),
            "50000 subschemas",
        ),
    ] {
        assert!(says(rig.compile("a", &schema).await, Refusal::Schema, limit));
        rig.settle().await;
    }
}

#[tokio::test]
async fn a_mask_that_explodes_ends_its_own_choice_alone() {
    let (rig, (schema, reply)) = (Rig::new(limits()), buried());
    let compiled = rig.compile("a", &schema).await.unwrap();
    let outcome = rig.permits(&compiled, &reply).await;
    assert!(says(outcome, Refusal::Schema, "192 MiB of memory for one reply"));
    assert_eq!(rig.permits(&compiled, "\"7\"").await, Ok(true));
}

#[tokio::test]
async fn a_reply_that_fills_the_lexers_cache_goes_on_with_the_same_masks() {
    const TAIL: usize = 700;
    let rig = Rig::new(limits());
    let schema = patterns([format!("^[a-z]*[a-m][a-z]{{{TAIL}}}$")].into_iter());
    let mut choice = Choice::new(&rig.compile("a", &schema).await.unwrap());
    let token = |letter: char| rig.text.encode_bare(&letter.to_string(), 9).unwrap()[0];
    choice.accept(token('"')).await.unwrap();
    let (mut random, mut reply, mut peak, mut since) = (fastrand::Rng::with_seed(1), vec![], 0, 0);
    while since < 20 {
        reply.push(random.lowercase());
        assert_eq!(choice.accept(token(reply[reply.len() - 1])).await, Ok(false));
        let may_end = reply.iter().nth_back(TAIL).is_some_and(|&letter| letter <= 'm');
        assert_eq!(choice.allowed().contains(&token('"')), may_end, "after {}", reply.len());
        peak = peak.max(rig.held());
        since += usize::from(rig.held() < peak / 2);
        assert!(reply.len() < 20_000, "the cache never filled");
    }
}

#[tokio::test]
async fn time_is_limited_too_but_is_never_called_the_requests_fault() {
    let rig = Rig::new(Limits { time: Duration::from_millis(20), ..limits() });
    assert!(says(rig.compile("a", &explosive()).await, Refusal::Slow, "20ms of processor time"));
    rig.settle().await;
}

#[tokio::test]
async fn work_stops_when_its_client_leaves_and_holds_up_only_its_tenants_schemas() {
    let rig = Rig::new(limits());
    let (null, running) = (json!({"type": "null"}), rig.compile("a", &json!({"const": 7})).await);
    // No limit that is counted stops this for hours. Written as Lark, it passes by the count of classes.
    let lark = format!("start: /(?i){}/", r"[\x00-\x{10FFFF}]{0}".repeat(200_000));
    let (tenant, before) = ("a".into(), rig.held());
    let others = async {
        until(|| rig.held() > before).await;
        assert_eq!(rig.permits(running.as_ref().unwrap(), "7").await, Ok(true));
        assert!(rig.compile("b", &null).await.is_ok());
    };
    tokio::select! {
        _ = rig.grammars.compile(&tenant, Source { lark, schemas: Vec::new() }) => panic!("it ended"),
        () = others => {}
    }
    drop(running);
    rig.settle().await;
    assert!(rig.compile("a", &null).await.is_ok());
}

#[tokio::test]
async fn a_tenants_own_limit_is_met_before_the_servers_and_a_newcomer_finds_room() {
    // Each worker counts for a sixteenth of the memory.
    let (rig, schema) = (Rig::new(Limits { workers: 16, ..limits() }), json!({"type": "array"}));
    let bracket = rig.text.encode_bare("[", 9).unwrap()[0];
    let mut running = Vec::new();
    for (tenant, workers, refusal) in
        [("a", 8, Refusal::TenantFull as fn(_) -> _), ("b", 4, Refusal::Shortage)]
    {
        let compiled = rig.compile(tenant, &schema).await.unwrap();
        for _ in 1..workers {
            running.push(Choice::new(&compiled));
            assert_eq!(running.last_mut().unwrap().accept(bracket).await, Ok(false));
        }
        assert!(says(Choice::new(&compiled).accept(bracket).await, refusal, "memory"));
    }
    assert!(rig.compile("c", &schema).await.is_ok());
    drop(running);
    rig.settle().await;
}

#[tokio::test]
async fn a_long_queue_keeps_few_workers_and_its_requests_are_compiled_again() {
    let rig = Rig::new(Limits { workers: 16, ..limits() });
    let mut queue = Vec::new();
    for number in 0..40 {
        queue.push(rig.compile("a", &json!({"const": [number]})).await.unwrap());
        until(|| rig.held() <= limits().memory / 8).await;
    }
    assert_eq!(rig.permits(&queue[39], "[39]").await, Ok(true));
    assert_eq!(rig.permits(&queue[39], "[0]").await, Ok(false));
}

#[tokio::test]
async fn a_server_with_no_first_worker_blames_itself() {
    let mut rig = Rig::new(limits());
    let nursery = Nursery(Err(io::ErrorKind::OutOfMemory.into()));
    rig.grammars = Grammars::new(nursery, &rig.text.lexicon(VOCAB), limits());
    assert!(says(rig.compile("a", &json!({})).await, Refusal::Shortage, "short of memory"));
    assert!(!rig.grammars.is_lost());
}
