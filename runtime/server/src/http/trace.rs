//! The names that a caller gives its own request. They are logged, so each must have a form that
//! neither a sentence nor a key has.

use axum::http::HeaderMap;

pub(super) const REQUEST_ID: &str = "x-request-id";
/// OpenAI's name for it.
pub(super) const CLIENT_REQUEST_ID: &str = "x-client-request-id";
const MAX_ID_BYTES: usize = 64;

#[derive(Clone)]
pub struct Trace {
    pub client_request_id: Option<String>,
    pub traceparent: Option<String>,
}

impl Trace {
    /// A key passes for an id, if a client puts it in the wrong header.
    pub(super) fn of(headers: &HeaderMap, is_key: impl Fn(&str) -> bool) -> Trace {
        let read = |name: &str, is_sound: fn(&str) -> bool| {
            let text = headers.get(name)?.to_str().ok().filter(|text| is_sound(text))?;
            let mut words = text.split(['-', '_', '.', ':']).chain([text]);
            (!words.any(&is_key)).then(|| text.to_owned())
        };
        Trace {
            client_request_id: read(CLIENT_REQUEST_ID, is_id).or_else(|| read(REQUEST_ID, is_id)),
            traceparent: read("traceparent", is_traceparent),
        }
    }
}

fn is_id(text: &str) -> bool {
    let all = |is_fit: fn(u8) -> bool| text.bytes().all(is_fit);
    let is_hex = text.len() >= 16 && all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
    text.len() <= MAX_ID_BYTES
        && all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte))
        && (is_hex || text.contains(|letter: char| letter.is_ascii_digit()))
        && !text.starts_with("sk-")
}

/// W3C Trace Context: a version, a trace, a span and flags.
fn is_traceparent(text: &str) -> bool {
    let is_zero = |part: &str| part.bytes().all(|byte| byte == b'0');
    text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f' | b'-'))
        && text.split('-').map(str::len).eq([2, 32, 16, 2])
        && !text.starts_with("ff")
        && !text.split('-').skip(1).take(2).any(is_zero)
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: &str = "6f1c0e2b9d7a48c3a5e0b7d41c9f8e23";

    fn is_logged(name: &str, value: &str) -> bool {
        let headers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
        let trace = Trace::of(&headers, |text| text == KEY);
        trace.client_request_id.or(trace.traceparent).is_some_and(|logged| logged == value)
    }

    #[test]
    fn only_a_client_id_that_is_neither_words_nor_a_key_is_logged() {
        for name in [REQUEST_ID, CLIENT_REQUEST_ID] {
            for id in ["0d9c2c1e-5a2b-4c57-9d53-1f6f3c1b7a10", "req_checkout-42", &"a".repeat(16)] {
                assert!(is_logged(name, id), "{id}");
            }
            let (long, wrapped) = ("1".repeat(65), format!("req_{KEY}"));
            for id in
                ["my-password-is-swordfish", "cafe", "a 1", "a1@b.c", "sk-1", KEY, &long, &wrapped]
            {
                assert!(!is_logged(name, id), "{id}");
            }
        }
    }

    #[test]
    fn only_a_valid_traceparent_is_logged() {
        let (trace, span) = ("4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7");
        let good = format!("00-{trace}-{span}-01");
        assert!(is_logged("traceparent", &good));
        let edits =
            [("00-", "ff-"), (trace, KEY), (span, "0000000000000000"), ("b", "B"), ("-01", "-01-")];
        for (old, new) in edits {
            assert!(!is_logged("traceparent", &good.replace(old, new)), "{new}");
        }
    }
}
