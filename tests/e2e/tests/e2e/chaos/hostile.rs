//! What a hostile tenant sends.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::harness::{Server, noise};
use crate::operator::{raw, request};

/// The connections that one thread leaves open and unread.
const HELD: usize = 24;

/// Schemas that cost far more than their size.
fn costly_schema(dice: &mut Rng) -> Value {
    let members = 10..dice.usize(12..50);
    let all = |pattern: fn(usize) -> String| {
        let patterns: Vec<_> = members.map(|at| json!({"pattern": pattern(at)})).collect();
        json!({"type": "string", "allOf": patterns})
    };
    match dice.u8(..4) {
        0 => all(|at| format!("b{at}")),
        1 => all(|at| format!("^yyyy(dd.*b{at}.*)?$")),
        2 => json!({"type": "string", "pattern": "\\p{L}".repeat(dice.usize(1..900))}),
        _ => {
            let one = |at| json!({"type": "object", "properties": {"b": {"const": at}}});
            json!({"anyOf": (0..dice.usize(1..2_000)).map(one).collect::<Vec<_>>()})
        }
    }
}

fn body(dice: &mut Rng) -> Value {
    let prompt = |dice: &mut Rng, most| noise(dice.u64(..4), dice.usize(1..most));
    match dice.u8(..200) {
        0 => {
            let schema = json!({"name": "x", "schema": costly_schema(dice)});
            let format = json!({"type": "json_schema", "json_schema": schema});
            json!({"prompt": "x", "max_tokens": 20, "n": dice.u8(1..9), "response_format": format})
        }
        // A large reply that costs no model time.
        1..4 => json!({"prompt": prompt(dice, 1_024), "max_tokens": 0, "echo": true, "n": 128}),
        // Up to twice the window.
        4..10 => {
            json!({"prompt": prompt(dice, 2_048), "max_tokens": 1, "cache_salt": dice.u8(..).to_string()})
        }
        10..12 => json!({"prompt": "x ".repeat(dice.usize(..200_000))}),
        12..20 => {
            json!({"prompt": prompt(dice, 40), "max_tokens": 900, "ignore_eos": true, "stream": true})
        }
        20..30 => {
            json!({"prompt": prompt(dice, 40), "max_tokens": 4, "n": dice.u8(..24), "logprobs": 20})
        }
        _ => json!({"prompt": prompt(dice, 40), "max_tokens": dice.u8(..6), "stream": dice.bool()}),
    }
}

/// Sends one request for each seed: whole, cut short, damaged or with no key. It then leaves at
/// once, reads some of the reply, or keeps the connection and reads nothing.
pub fn run(server: &Server, key: &str, seeds: impl Iterator<Item = u64>) {
    let mut held: VecDeque<TcpStream> = VecDeque::new();
    for mut dice in seeds.map(Rng::with_seed) {
        let key = if dice.u8(..16) == 0 { "wrong" } else { key };
        let mut bytes = request(key, body(&mut dice)).into_bytes();
        let (at, is_whole) = (dice.usize(..bytes.len()), dice.u8(..8) > 0);
        match dice.bool() {
            _ if is_whole => {}
            true => bytes.truncate(at),
            false => bytes[at] = dice.u8(..),
        }
        let mut stream = raw(server, "");
        // The server may refuse, and close, before it has read it all.
        stream.set_write_timeout(Some(Duration::from_secs(1))).unwrap();
        _ = stream.write_all(&bytes);
        match dice.u8(..8) {
            0 => held.push_back(stream),
            2.. if is_whole => {
                stream.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
                _ = stream.take(dice.u64(1..3_000)).read_to_end(&mut Vec::new());
            }
            _ => {}
        }
        held.drain(..held.len().saturating_sub(HELD));
    }
}
