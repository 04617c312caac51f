//! Finds a marker in a stream of characters.

/// Passes text on, holding back white space and whatever may be the start of its marker.
#[derive(Clone)]
pub(super) struct Seeker {
    /// ASCII, with a first character that does not occur in it again.
    marker: &'static str,
    held: String,
    matched: usize,
}

impl Seeker {
    pub fn new(marker: &'static str) -> Seeker {
        Seeker { marker, held: String::new(), matched: 0 }
    }

    /// When the marker ends, returns it with the white space before it, and starts afresh.
    pub fn push(&mut self, next: char, out: &mut String) -> Option<String> {
        if !self.marker[self.matched..].starts_with(next) && self.matched > 0 {
            self.flush(out);
        }
        self.held.push(next);
        if self.marker[self.matched..].starts_with(next) {
            self.matched += 1;
        } else if !next.is_whitespace() {
            self.flush(out);
        }
        (self.matched == self.marker.len()).then(|| {
            self.matched = 0;
            std::mem::take(&mut self.held)
        })
    }

    pub fn holds_only_space(&self) -> bool {
        self.matched == 0
    }

    pub fn flush(&mut self, out: &mut String) {
        out.push_str(&self.held);
        self.held.clear();
        self.matched = 0;
    }
}
