//! Errors, in OpenAI's shape and in Cloudflare's.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use plimsoll_engine::{Failure, Rejection};
use plimsoll_text::TextError;
use serde_json::{Value, json};

use crate::grammars::Refusal;
use crate::room::Shortage;

const OVER_WINDOW: &str = "context_length_exceeded";
const NO_SUCH_MODEL: &str = "model_not_found";

/// The longest message or parameter name, in bytes. Either may quote the request.
const MAX_QUOTED: usize = 1_000;

/// Why a request has no answer. It may quote the request, so it goes to the client and to no log.
#[derive(Debug)]
pub(super) struct ApiError {
    pub status: StatusCode,
    pub code: &'static str,
    pub param: Option<String>,
    pub message: String,
}

/// An error response in the shape that clients of `path` expect.
pub fn refusal(path: &str, status: StatusCode, code: &'static str, message: &str) -> Response {
    let error = ApiError::new(status, code, message);
    let is_openai = path.split('/').nth(6) == Some("v1");
    if path.starts_with("/client/v4/") && !is_openai {
        error.for_cloudflare()
    } else {
        error.into_response()
    }
}

fn shortened(text: impl ToString) -> String {
    let mut text = text.to_string();
    if text.len() > MAX_QUOTED {
        text.replace_range(text.floor_char_boundary(MAX_QUOTED).., "…");
    }
    text
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl ToString) -> ApiError {
        ApiError { status, code, param: None, message: shortened(message) }
    }

    pub fn bad_request(code: &'static str, param: &str, message: impl ToString) -> ApiError {
        let error = ApiError::new(StatusCode::BAD_REQUEST, code, message);
        ApiError { param: Some(shortened(param)), ..error }
    }

    /// `complaint` completes a sentence that starts with the parameter's name.
    pub fn invalid(param: &str, complaint: impl std::fmt::Display) -> ApiError {
        ApiError::bad_request("invalid_value", param, format!("`{param}` {complaint}"))
    }

    pub fn no_such_model(name: &str, served: &[String]) -> ApiError {
        let message = format!("this server serves `{}`, not `{name}`", served.join("`, `"));
        let error = ApiError::bad_request(NO_SUCH_MODEL, "model", message);
        ApiError { status: StatusCode::NOT_FOUND, ..error }
    }

    pub fn unavailable(code: &'static str, message: impl ToString) -> ApiError {
        ApiError::new(StatusCode::SERVICE_UNAVAILABLE, code, message)
    }

    pub fn internal(message: impl ToString) -> ApiError {
        ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", message)
    }

    /// `param` is the field that held the text.
    pub fn of_text(error: TextError, param: &str) -> ApiError {
        let (code, param) = match error {
            TextError::FarTooLong { .. } => (OVER_WINDOW, param),
            TextError::ReservedVariable(_) => ("invalid_value", "chat_template_kwargs"),
            TextError::Grammar(_) => ("invalid_schema", param),
            _ => ("invalid_value", param),
        };
        ApiError::bad_request(code, param, error)
    }

    /// `param` is the field that held the schema.
    pub fn of_grammar(refusal: Refusal, param: &str) -> ApiError {
        match refusal {
            Refusal::Schema(_) => ApiError::bad_request("invalid_schema", param, refusal),
            Refusal::Slow(_) => ApiError::unavailable("schema_too_slow", refusal),
            Refusal::TenantFull(_) => {
                ApiError::new(StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded", refusal)
            }
            Refusal::Shortage(_) => ApiError::unavailable("overloaded", refusal),
        }
    }

    /// `input` is what this route calls the prompt.
    pub fn of_rejection(rejection: Rejection, input: &str) -> ApiError {
        let param = rejection.param().map(|param| if param == "prompt" { input } else { param });
        let param =
            param.map(|param| if param == "stop_tokens" { "stop_token_ids" } else { param });
        match (&rejection, param) {
            (Rejection::OverWindow { .. } | Rejection::OverShare { .. }, _) => {
                ApiError::bad_request(OVER_WINDOW, input, rejection)
            }
            (_, Some(param)) => ApiError::bad_request("invalid_value", param, rejection),
            (Rejection::TenantQueueFull { .. }, _) => {
                ApiError::new(StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded", rejection)
            }
            (Rejection::QueueFull { .. }, _) => ApiError::unavailable("overloaded", rejection),
            _ => ApiError::unavailable("unavailable", rejection),
        }
    }

    pub fn openai_body(&self) -> Value {
        let kind = match self.status.as_u16() {
            401 => "authentication_error",
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        let ApiError { message, param, code, .. } = self;
        json!({"error": {"message": message, "type": kind, "param": param, "code": code}})
    }

    /// Cloudflare's status and numeric code.
    fn as_cloudflare(&self) -> (StatusCode, u32) {
        match (self.code, self.status.as_u16()) {
            (NO_SUCH_MODEL, _) => (StatusCode::BAD_REQUEST, 5007),
            (OVER_WINDOW, _) => (StatusCode::PAYLOAD_TOO_LARGE, 5021),
            (_, 401) => (self.status, 10000),
            (_, 404 | 405) => (self.status, 7000),
            (_, 413) => (self.status, 3006),
            (_, 429 | 503) => (self.status, 3040),
            (_, 500..) => (self.status, 3043),
            _ => (self.status, 5004),
        }
    }

    pub fn cloudflare_body(&self) -> Value {
        let errors = json!([{"code": self.as_cloudflare().1, "message": self.message}]);
        json!({"success": false, "errors": errors, "messages": [], "result": null})
    }

    pub fn for_cloudflare(self) -> Response {
        respond(self.as_cloudflare().0, self.cloudflare_body())
    }
}

impl From<Failure> for ApiError {
    fn from(failure: Failure) -> ApiError {
        match failure {
            Failure::QueueTimeout | Failure::Displaced => {
                ApiError::unavailable("overloaded", failure)
            }
            Failure::Unavailable(_) => ApiError::unavailable("unavailable", failure),
            Failure::HandOff { interrupted: true, .. } => {
                ApiError::unavailable("hand_off_failed", failure)
            }
            Failure::HandOff { .. } => {
                ApiError::new(StatusCode::BAD_REQUEST, "no_hand_off", failure)
            }
            _ => ApiError::internal(failure),
        }
    }
}

impl From<Shortage> for ApiError {
    fn from(shortage: Shortage) -> ApiError {
        let (status, code, message) = shortage.of_memory();
        ApiError::new(status, code, message)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        respond(self.status, self.openai_body())
    }
}

fn respond(status: StatusCode, body: Value) -> Response {
    let mut response = (status, Json(body)).into_response();
    if matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE) {
        response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
    } else if status == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenants_limit_is_429_and_the_servers_is_503_and_both_say_when_to_retry() {
        let tenant = || ApiError::of_rejection(Rejection::TenantQueueFull { limit: 1 }, "prompt");
        let server = ApiError::of_rejection(Rejection::QueueFull { limit: 1 }, "prompt");
        assert_eq!(tenant().cloudflare_body()["errors"][0]["code"], 3040);
        for (error, status) in [(tenant(), 429), (server, 503), (Failure::QueueTimeout.into(), 503)]
        {
            let response = error.into_response();
            assert_eq!(response.status(), status);
            assert!(response.headers().contains_key(header::RETRY_AFTER));
        }
    }

    #[test]
    fn a_message_never_repeats_much_of_a_request() {
        let error = ApiError::invalid(&"é".repeat(99_999), "is unknown");
        assert!(error.openai_body().to_string().len() < 3 * MAX_QUOTED);
    }
}
