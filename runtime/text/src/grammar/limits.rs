//! The limits that llguidance counts, and its refusals in the words of `docs/api.md`.

use llguidance::api::ParserLimits;

/// The longest explanation of a refusal, in bytes. llguidance may quote a whole schema.
const MAX_REASON: usize = 400;

/// A step of the lexer is one node of a regular expression: some 50 ns.
const COMPILE_STEPS: u64 = 1_000_000;
const MASK_STEPS: u64 = 10_000_000;
const MASK_ITEMS: usize = 5_000_000;
/// Symbols are numbered in 16 bits, less a few.
const SYMBOLS: usize = 65_524;

/// A limit that is met during a reply ends that reply, so those on a mask are far above what the
/// limits on compiling let through.
pub(super) fn of_parser() -> ParserLimits {
    ParserLimits {
        initial_lexer_fuel: COMPILE_STEPS,
        step_lexer_fuel: MASK_STEPS,
        step_max_items: MASK_ITEMS,
        // They are a cache, which a server drops when its memory is full.
        max_lexer_states: usize::MAX,
        // `width` limits them before the reply begins.
        max_items_in_row: usize::MAX,
        verbose_errors: false,
        ..ParserLimits::default()
    }
}

/// Explains one of llguidance's errors, which are only text.
pub(super) fn reason(error: impl ToString) -> String {
    let error = error.to_string();
    let error = error.split("<backtrace>").next().unwrap_or_default();
    let words =
        error.lines().take_while(|line| !line.contains(" | ")).flat_map(str::split_whitespace);
    let mut reason = words.collect::<Vec<_>>().join(" ");
    if let Some(limit) = limit_behind(&reason) {
        return limit;
    }
    reason.truncate(reason.floor_char_boundary(MAX_REASON));
    reason
}

fn limit_behind(error: &str) -> Option<String> {
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| error.contains(phrase));
    let over = |limit: u64, what| Some(format!("it is over the limit of {limit} {what}"));
    if error.starts_with("NoExtensionBias") {
        Some("no text can satisfy it".into())
    } else if says(&["grammar.symbols.len()", "CSymIdx", "grammar size (number of symbols)"]) {
        over(SYMBOLS as u64, "symbols in a compiled grammar")
    } else if says(&["initial lexer configuration", "relevance of lexemes", "lexer precomputation"])
    {
        over(COMPILE_STEPS, "lexer steps for compiling")
    } else if says(&["Unable to determine if regex is empty"]) {
        over(10_000, "lexer steps for finding a string that fits its patterns and lengths")
    } else if says(&["schema too large"]) {
        over(50_000, "subschemas, once `allOf` and `anyOf` are multiplied out")
    } else if says(&["intersection stack level"]) {
        over(128, "levels for merging subschemas")
    } else if says(&["too many expressions constructed"]) {
        over(MASK_STEPS, "lexer steps for one token")
    } else if says(&["Too many items"]) {
        over(MASK_ITEMS as u64, "parser steps for one token")
    } else {
        None
    }
}
