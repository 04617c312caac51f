//! Server-sent events, padded so that their sizes do not give away the tokens' lengths.

use super::{Object, Reply};

/// The part of an event that varies is padded to a multiple of this, which holds any ordinary
/// token. Each log-probability adds as much again.
const PADDING_BLOCK: usize = 192;

const FILLER: &[u8; 32] = b"abcdefghijklmnopqrstuvwxyz234567";

/// Where a dialect puts a stream's events.
pub(in crate::api) struct Events {
    pub(super) frame: String,
    /// The field that holds the filler and the size that it pads to, unless the client declined.
    padding: Option<(&'static str, usize)>,
    /// Filler that repeats would vanish if a proxy compressed the stream.
    noise: blake3::OutputReader,
}

impl Events {
    pub(super) fn new(reply: &Reply, filler_field: &'static str) -> Events {
        let options = &reply.job.options;
        let block = PADDING_BLOCK * (1 + options.logprobs.map_or(0, |top| usize::from(top) + 1));
        Events {
            frame: String::new(),
            padding: options.stream_padding.then_some((filler_field, block)),
            noise: blake3::Hasher::new().update(reply.request_id.as_bytes()).finalize_xof(),
        }
    }

    /// `head` has the fields whose size no token decides, and `rest` adds the others.
    pub fn send(&mut self, name: Option<&str>, head: Object, rest: impl FnOnce(Object) -> Object) {
        let fixed = head.size();
        let mut event = rest(head);
        if let Some((field, block)) = self.padding {
            let varying = event.size() - fixed;
            let mut filler = vec![0; varying.next_multiple_of(block) - varying];
            self.noise.fill(&mut filler);
            let letter = |byte: &u8| char::from(FILLER[usize::from(byte % 32)]);
            event = event.with(field, filler.iter().map(letter).collect::<String>());
        }
        self.send_fixed(name, &event.end());
    }

    /// An event that holds nothing of the reply, such as an error.
    pub fn send_fixed(&mut self, name: Option<&str>, data: &str) {
        self.frame.extend(name.into_iter().flat_map(|name| ["event: ", name, "\n"]));
        self.frame.extend(["data: ", data, "\n\n"]);
    }

    /// How OpenAI's older streams end, and those that were modelled on them.
    pub fn done(&mut self) {
        self.send_fixed(None, "[DONE]");
    }

    /// Empty lines. A comment would break readers that take every other line for data.
    pub fn keep_alive(&mut self) {
        self.frame.push_str("\n\n");
    }
}
