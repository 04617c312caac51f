//! Stop strings, found in text that arrives in pieces.

use std::sync::Arc;

/// A request's stop strings, prepared once for all its choices.
#[derive(Clone)]
pub struct Stops(Arc<[Stop]>);

struct Stop {
    bytes: Vec<u8>,
    /// After a mismatch with `n` bytes matched, `fallback[n]` bytes still match (Knuth, Morris
    /// and Pratt).
    fallback: Vec<usize>,
}

impl Stop {
    fn new(text: &str) -> Stop {
        let mut stop = Stop { bytes: text.into(), fallback: vec![0, 0] };
        for index in 1..stop.bytes.len() {
            stop.fallback.push(stop.advance(stop.fallback[index], stop.bytes[index]));
        }
        stop
    }

    fn advance(&self, mut matched: usize, byte: u8) -> usize {
        while matched > 0 && self.bytes[matched] != byte {
            matched = self.fallback[matched];
        }
        matched + usize::from(self.bytes[matched] == byte)
    }
}

impl Stops {
    /// An empty string stops nothing.
    pub fn new(strings: &[String]) -> Stops {
        Stops(strings.iter().filter(|text| !text.is_empty()).map(|text| Stop::new(text)).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A scanner for one reply.
    pub fn scanner(&self) -> StopScanner {
        StopScanner {
            stops: self.clone(),
            matched: vec![0; self.0.len()],
            held: String::new(),
            found: None,
        }
    }
}

/// Passes text on, holding back whatever may yet turn out to be the start of a stop string.
pub struct StopScanner {
    stops: Stops,
    matched: Vec<usize>,
    held: String,
    found: Option<String>,
}

impl StopScanner {
    /// Appends what is now known to come before any stop. True if a stop string has ended, after
    /// which the scanner is spent. Of stops that end together, the longest counts.
    pub fn push(&mut self, text: &str, out: &mut String) -> bool {
        let start = self.held.len();
        self.held.push_str(text);
        for (offset, byte) in text.bytes().enumerate() {
            let mut found = 0;
            for (stop, matched) in self.stops.0.iter().zip(&mut self.matched) {
                *matched = stop.advance(*matched, byte);
                if *matched == stop.bytes.len() {
                    found = found.max(*matched);
                }
            }
            if found > 0 {
                let end = start + offset + 1;
                out.push_str(&self.held[..end - found]);
                self.found = Some(self.held[end - found..end].into());
                self.held.clear();
                return true;
            }
        }
        let safe = self.held.len() - self.matched.iter().max().unwrap_or(&0);
        out.push_str(&self.held[..safe]);
        self.held.drain(..safe);
        false
    }

    /// The stop string that has ended the text, if one has.
    pub fn found(&self) -> Option<&str> {
        self.found.as_deref()
    }

    /// Appends what was held back, as the reply has ended without a stop.
    pub fn finish(&mut self, out: &mut String) {
        out.push_str(&std::mem::take(&mut self.held));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures::check;

    #[test]
    fn text_ends_before_the_first_stop_however_it_is_cut() {
        let lists = |text, most| prop::collection::vec(text, 0..most);
        check((lists("[abé]{1,5}", 4), lists("[abé]{0,4}", 9)), |(stops, pieces)| {
            let whole = pieces.concat();
            let ends =
                stops.iter().filter_map(|stop| whole.find(stop).map(|at| (at + stop.len(), at)));
            let first = ends.min().map(|(_, start)| start);

            let (mut scanner, mut text) = (Stops::new(&stops).scanner(), String::new());
            let stopped = pieces.iter().any(|piece| scanner.push(piece, &mut text));
            scanner.finish(&mut text);
            let found = scanner.found().map(|stop| whole[text.len()..].starts_with(stop));
            assert_eq!(found, stopped.then_some(true));
            assert_eq!(
                (stopped, &*text),
                (first.is_some(), &whole[..first.unwrap_or(whole.len())])
            );
        });
    }

    #[test]
    fn only_a_possible_start_of_a_stop_is_held_back() {
        let (mut scanner, mut text) = (Stops::new(&["END".into()]).scanner(), String::new());
        assert!(!scanner.push("the EN", &mut text));
        assert_eq!(text, "the ");
        assert!(!scanner.push("T", &mut text));
        assert_eq!(text, "the ENT");
    }
}
