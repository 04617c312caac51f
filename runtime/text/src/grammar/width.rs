//! Finds how many alternatives a grammar keeps open at once, before any reply begins.
//!
//! llguidance's parser takes time in the square of that number, for every token. The places that a
//! reply can reach are walked here as an LR(0) automaton's states, which the parser's rows contain.
//! So nothing is counted that could not happen, however alternatives are nested or shared.

use std::collections::{BTreeMap, HashSet, VecDeque};

use llguidance::earley::{CGrammar, CSymIdx};

/// Room for the 500 optional properties that an object may have, and about 50 ms for a mask.
const MAX_OPEN: usize = 4_096;

/// The walk ends after this many items. The automaton can be exponential in the grammar.
const WALK_ITEMS: usize = 2_000_000;

/// What is left of a rule. Its address tells it from any other.
type Item<'a> = &'a [CSymIdx];

pub(super) fn check(grammar: &CGrammar) -> Result<(), String> {
    let rules = |symbol| grammar.rules_of(symbol).iter().map(|&rule| grammar.rule_rhs(rule).0);
    let mut queue = VecDeque::from([rules(grammar.start()).collect::<Vec<Item>>()]);
    let (mut seen, mut walked) = (HashSet::new(), 0);
    while let Some(mut items) = queue.pop_front().filter(|_| walked < WALK_ITEMS) {
        // For each symbol that may come next, the items that would follow it.
        let mut after: BTreeMap<usize, Vec<Item>> = BTreeMap::new();
        let mut open = 0;
        while let Some(item) = items.pop() {
            open += 1;
            if open > MAX_OPEN {
                return Err(format!(
                    "it is over the limit of {MAX_OPEN} rules that are open at once"
                ));
            }
            let Some((&symbol, rest)) = item.split_first() else { continue };
            let following = after.entry(symbol.as_index()).or_default();
            if following.is_empty() {
                items.extend(rules(symbol));
            }
            following.push(rest);
            if grammar.sym_data(symbol).is_nullable {
                items.push(rest);
            }
        }
        walked += open;
        for mut items in after.into_values() {
            items.sort_unstable_by_key(|item| item.as_ptr());
            items.dedup_by_key(|item| item.as_ptr());
            if seen.insert(items.iter().map(|item| item.as_ptr()).collect::<Vec<_>>()) {
                queue.push_back(items);
            }
        }
    }
    Ok(())
}
