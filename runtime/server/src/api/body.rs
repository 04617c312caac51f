//! Reads and parses a request's body, within its limits.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::{StatusCode, header};
use http_body_util::BodyExt;
use serde_json::Value;

use super::error::ApiError;
use super::limits;
use super::request::Fields;

/// How long the rest of an oversized body is read and thrown away.
const DISCARD_TIME: Duration = Duration::from_secs(5);

/// The body, unless it is over `limit` bytes. A declared length is refused before any of it is read.
pub(super) async fn read(request: Request, limit: usize) -> Result<Vec<u8>, ApiError> {
    let awaits_consent = request.headers().contains_key(header::EXPECT);
    let mut body = request.into_body();
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large((!awaits_consent).then_some(body), limit));
    }
    let mut bytes = Vec::new();
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|error| {
            malformed("incomplete_body", format!("the request's body did not arrive: {error}"))
        })?;
        let data = frame.into_data().unwrap_or_default();
        if bytes.len() + data.len() > limit {
            return Err(too_large(Some(body), limit));
        }
        bytes.extend_from_slice(&data);
    }
    Ok(bytes)
}

/// Many clients read no reply until they have sent everything, and would see only a reset if the
/// connection closed under them.
fn too_large(arriving: Option<Body>, limit: usize) -> ApiError {
    if let Some(mut body) = arriving {
        let discard = async move { while let Some(Ok(_)) = body.frame().await {} };
        tokio::spawn(tokio::time::timeout(DISCARD_TIME, discard));
    }
    let message = format!("the request's body is over the limit of {limit} bytes");
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
}

fn malformed(code: &'static str, message: impl ToString) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, code, message)
}

/// The fields of a JSON object.
pub(super) fn parse(bytes: &[u8], window: usize) -> Result<Fields, ApiError> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let mut budget = JsonBudget::new(window);
    match budget.parse(bytes) {
        Ok(Value::Object(fields)) => Ok(Fields::top(fields)),
        Ok(_) => Err(malformed("invalid_json", "the request's body must be a JSON object")),
        Err(complaint) => Err(malformed("invalid_json", format!("the request's body {complaint}"))),
    }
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
            let outcome = read(Request::new(body), 17).await.map_err(|error| error.status.as_u16());
            assert_eq!(outcome, if accepted { Ok(vec![b'x'; 17]) } else { Err(413) });
        }
    }
}
