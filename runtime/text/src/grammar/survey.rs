//! Tries a grammar's regular expressions before any reply begins.
//!
//! llguidance builds its automaton as a reply reaches each state, so a pattern can compile at once
//! and explode some characters in. This builds the first states of every expression, nearest first,
//! so that such a pattern is refused while a refusal can still have its own status.

use std::collections::{HashSet, VecDeque};

use llguidance::earley::lexerspec::LexerSpec;
use llguidance::earley::regexvec::NextByte;

use super::limits;

/// The most lexer steps that one byte of one expression may take.
const BYTE_STEPS: u64 = 200_000;

/// The survey leaves an expression after this many transitions, and ends after this many steps. A
/// string with a length has a state for each character, so there may be no other end.
const TRANSITIONS: usize = 16_000;
const SURVEY_STEPS: u64 = 1_000_000;

/// Whether a schema's JSON text may hold an expression of the client's making. Those for types,
/// lengths and formats are llguidance's own, and cheap.
pub(super) fn is_needed(schema: &str) -> bool {
    [r#""pattern"#, r#""multipleOf""#].iter().any(|keyword| schema.contains(keyword))
}

pub(super) fn check(spec: &LexerSpec) -> Result<(), String> {
    let mut lexer = spec.to_regex_vec(&mut limits::of_parser()).map_err(limits::reason)?;
    // One byte of each class that the expressions tell apart.
    let mut classes = HashSet::new();
    let bytes: Vec<u8> =
        (0..=255).filter(|&byte| classes.insert(lexer.alpha().map(byte))).collect();

    let mut queue = VecDeque::new();
    for (expression, lexeme) in spec.all_lexemes().iter().enumerate() {
        let mut alone = spec.alloc_lexeme_set();
        alone.add(lexeme);
        queue.push_back((expression, lexer.initial_state(&alone)));
    }
    let (mut tried, mut total, mut seen) = (vec![0; queue.len()], 0, HashSet::new());
    while let Some((expression, state)) = queue.pop_front() {
        if state.is_dead() || tried[expression] >= TRANSITIONS {
            continue;
        }
        let next_byte = lexer.next_byte(state);
        let bytes = match &next_byte {
            NextByte::ForcedByte(byte) => std::slice::from_ref(byte),
            NextByte::ForcedEOI | NextByte::Dead => &[],
            _ => &bytes,
        };
        for &byte in bytes {
            lexer.set_fuel(BYTE_STEPS);
            let next = lexer.transition(state, byte);
            if lexer.has_error() {
                let limit = format!("{BYTE_STEPS} lexer steps for one character");
                return Err(format!("a pattern is over the limit of {limit}"));
            }
            tried[expression] += 1;
            total += 1 + BYTE_STEPS - lexer.get_fuel();
            if total >= SURVEY_STEPS {
                return Ok(());
            }
            if seen.insert(next) {
                queue.push_back((expression, next));
            }
        }
    }
    Ok(())
}
