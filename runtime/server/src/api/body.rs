//! Reads and parses a request's body, within its limits.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode, header};
use http_body_util::BodyExt;
use serde_json::Value;

use super::error::ApiError;
use super::limits;
use super::request::Fields;
use crate::room::Claim;

/// How long the rest of a refused body is read and thrown away.
const DISCARD_TIME: Duration = Duration::from_secs(5);

/// The body, unless it is over `limit` bytes or `claim` cannot cover it. A declared length is
/// refused before any of it is read.
pub(super) async fn read(
    request: Request,
    limit: usize,
    claim: &mut Claim,
) -> Result<Vec<u8>, ApiError> {
    let awaits_consent = request.headers().contains_key(header::EXPECT);
    let (mut body, mut bytes) = (request.into_body(), Vec::new());
    let declared = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
    if let Err(error) = make_room(&mut bytes, declared, limit, claim) {
        if !awaits_consent {
            discard(body);
        }
        return Err(error);
    }
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|error| {
            malformed("incomplete_body", format!("the request's body did not arrive: {error}"))
        })?;
        let data = frame.into_data().unwrap_or_default();
        if let Err(error) = make_room(&mut bytes, data.len(), limit, claim) {
            discard(body);
            return Err(error);
        }
        bytes.extend_from_slice(&data);
    }
    Ok(bytes)
}

fn make_room(
    bytes: &mut Vec<u8>,
    more: usize,
    limit: usize,
    claim: &mut Claim,
) -> Result<(), ApiError> {
    let needed = bytes.len().saturating_add(more);
    if needed > limit {
        let message = format!("the request's body is over the limit of {limit} bytes");
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message));
    }
    if needed > bytes.capacity() {
        let capacity = (2 * bytes.capacity()).clamp(needed, limit);
        claim.admit(capacity)?;
        bytes.reserve_exact(capacity - bytes.len());
    }
    Ok(())
}

/// Many clients read no reply until they have sent everything, and would see only a reset if the
/// connection closed under them.
fn discard(mut body: Body) {
    let discard = async move { while let Some(Ok(_)) = body.frame().await {} };
    tokio::spawn(tokio::time::timeout(DISCARD_TIME, discard));
}

fn malformed(code: &'static str, message: impl ToString) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, code, message)
}

/// The compression that a request says that its body has.
pub(super) fn coding(headers: &HeaderMap) -> Option<String> {
    let coding = headers.get(header::CONTENT_ENCODING)?.to_str().ok()?;
    (!coding.is_empty() && !coding.eq_ignore_ascii_case("identity")).then(|| coding.into())
}

/// The fields of a JSON object. Plain JSON is read whatever its headers say.
pub(super) fn parse(
    bytes: &[u8],
    coding: Option<String>,
    window: usize,
) -> Result<Fields, ApiError> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let complaint = match JsonBudget::new(window).parse(bytes) {
        Ok(Value::Object(fields)) => return Ok(Fields::top(fields)),
        Ok(_) => "must be a JSON object".into(),
        Err(complaint) => match foreign_encoding(bytes, coding) {
            Some(found) => format!("must be uncompressed UTF-8, but its encoding is {found}"),
            None => complaint,
        },
    };
    Err(malformed("invalid_json", format!("the request's body {complaint}")))
}

fn foreign_encoding(bytes: &[u8], coding: Option<String>) -> Option<String> {
    let by_its_start = match bytes {
        [0x1f, 0x8b, ..] => "gzip",
        [0x28, 0xb5, 0x2f, 0xfd, ..] => "zstd",
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => "UTF-32",
        [b'{', 0, 0, 0, ..] | [0, 0, 0, b'{', ..] => "UTF-32",
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [b'{', 0, ..] | [0, b'{', ..] => "UTF-16",
        _ => {
            let offset = str::from_utf8(bytes).err().map(|error| error.valid_up_to());
            return coding.or(offset.map(|offset| format!("something else at byte {offset}")));
        }
    };
    Some(by_its_start.into())
}

/// The JSON values that may still be parsed.
pub(super) struct JsonBudget {
    limit: usize,
    used: usize,
}

impl JsonBudget {
    pub fn new(window: usize) -> JsonBudget {
        JsonBudget { limit: limits::json_values(window), used: 0 }
    }

    /// Checks the limits before it allocates anything. An error completes a sentence about the text.
    pub fn parse(&mut self, text: &[u8]) -> Result<Value, String> {
        let (mut depth, mut quoted, mut escaped) = (0_usize, false, false);
        for &byte in text {
            match byte {
                _ if escaped => escaped = false,
                b'\\' => escaped = quoted,
                b'"' => quoted = !quoted,
                _ if quoted => {}
                b',' => self.used += 1,
                b']' | b'}' => depth = depth.saturating_sub(1),
                b'[' | b'{' if depth == limits::JSON_DEPTH => {
                    return Err(format!("nests more than {depth} levels deep"));
                }
                b'[' | b'{' => (depth, self.used) = (depth + 1, self.used + 1),
                _ => {}
            }
        }
        if self.used > self.limit {
            return Err(format!("holds more than {} JSON values", self.limit));
        }
        serde_json::from_slice(text).map_err(|error| format!("is not valid JSON: {error}"))
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use bytes::Bytes;
    use futures_util::stream;

    use super::*;
    use crate::room::Ledger;

    #[test]
    fn depth_and_size_are_limited_exactly_and_strings_do_not_count() {
        let parse = |text: String| JsonBudget::new(0).parse(text.as_bytes());
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(parse(nested(limits::JSON_DEPTH)).is_ok());
        assert!(parse(nested(limits::JSON_DEPTH + 1)).unwrap_err().contains("64 levels"));
        assert!(parse(format!(r#""\\\"{}""#, "[".repeat(999))).is_ok());

        let zeros = |count: usize| format!("[{}0]", "0,".repeat(count - 1));
        assert!(parse(zeros(limits::json_values(0))).is_ok());
        assert!(parse(zeros(limits::json_values(0) + 1)).unwrap_err().contains("JSON values"));
    }

    #[tokio::test]
    async fn a_body_is_limited_whether_or_not_it_declares_its_length() {
        let undeclared = |count| {
            let chunks = std::iter::repeat_n(Ok::<_, Infallible>(Bytes::from_static(b"x")), count);
            Body::from_stream(stream::iter(chunks))
        };
        for (body, accepted) in [
            (Body::from(vec![b'x'; 17]), true),
            (Body::from(vec![b'x'; 18]), false),
            (undeclared(17), true),
            (undeclared(18), false),
        ] {
            let mut claim = Ledger::new(99, false).claim(&"a".into());
            let outcome = read(Request::new(body), 17, &mut claim).await;
            let outcome =
                outcome.map(|bytes| (bytes, claim.amount())).map_err(|it| it.status.as_u16());
            assert_eq!(outcome, if accepted { Ok((vec![b'x'; 17], 17)) } else { Err(413) });
        }
    }

    #[test]
    fn a_body_in_another_encoding_is_refused_by_its_name() {
        for (bytes, coding, name) in [
            (&b"\x1f\x8b\x08\0"[..], None, "is gzip"),
            (b"\x0b\x01\x80{}\x03", Some("br"), "is br"),
            (b"\xff\xfe{\0}\0", None, "is UTF-16"),
            (b"\0{\0}", None, "is UTF-16"),
            (b"\xff\xfe\0\0{\0\0\0}\0\0\0", None, "is UTF-32"),
            (b"{\"a\": \"\xe9\"}", None, "something else at byte 7"),
            (b"{]", None, "not valid JSON"),
        ] {
            let message = parse(bytes, coding.map(String::from), 1).err().unwrap().message;
            assert!(message.contains(name), "{message}");
        }
        assert!(parse(b"{}", Some("utf-8".into()), 1).is_ok());
    }
}
