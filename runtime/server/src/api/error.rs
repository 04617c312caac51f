//! Errors. Each dialect has a shape of its own for them.

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use plimsoll_engine::{Failure, Rejection};
use plimsoll_text::TextError;

use super::dialects::{self, ErrorShape};
use crate::accounts::OverLimit;
use crate::grammars::Refusal;
use crate::room::Shortage;

pub(super) const OVER_WINDOW: &str = "context_length_exceeded";
pub(super) const NO_SUCH_MODEL: &str = "model_not_found";

/// The longest message or parameter name, in bytes. Either may quote the request.
const MAX_QUOTED: usize = 1_000;

/// Why a request has no answer. It may quote the request, so it goes to the client and to no log.
#[derive(Clone, Debug)]
pub(super) struct ApiError {
    pub status: StatusCode,
    pub code: &'static str,
    pub param: Option<String>,
    pub message: String,
    /// The tokens that a request needs at least, and the window that they are over.
    pub overflow: Option<(u64, u64)>,
    /// In seconds, if its status invites another try.
    pub retry_after: u64,
}

/// The response to a request that no route will read.
pub fn refusal(status: StatusCode, code: &'static str, message: &str) -> Response {
    ApiError::new(status, code, message).into_response()
}

/// Gives an error the body that the clients of one path expect, wherever it arose.
pub struct Errors(ErrorShape);

impl Errors {
    pub fn of(path: &str) -> Errors {
        Errors(dialects::error_shape(path))
    }

    /// Any other response passes unchanged.
    pub fn write(&self, mut response: Response) -> Response {
        let Some(error) = response.extensions_mut().remove::<ApiError>() else { return response };
        let (status, body) = self.0(&error);
        let mut response = (status, Json(body)).into_response();
        let headers = response.headers_mut();
        if matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE) {
            headers.insert(header::RETRY_AFTER, error.retry_after.into());
        } else if status == StatusCode::UNAUTHORIZED {
            headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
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
        ApiError {
            status,
            code,
            param: None,
            message: shortened(message),
            overflow: None,
            retry_after: 1,
        }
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
            TextError::FarTooLong { counted, window } => {
                return ApiError::overflow(counted as u64 + 1, window as u64, param, error);
            }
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
            (
                &Rejection::OverWindow { prompt, max_tokens, context: window, .. }
                | &Rejection::OverShare { prompt, max_tokens, share: window, .. },
                _,
            ) => ApiError::overflow(prompt + max_tokens, window, input, rejection),
            (_, Some(param)) => ApiError::bad_request("invalid_value", param, rejection),
            (Rejection::TenantQueueFull { .. }, _) => {
                ApiError::new(StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded", rejection)
            }
            (Rejection::QueueFull { .. }, _) => ApiError::unavailable("overloaded", rejection),
            _ => ApiError::unavailable("unavailable", rejection),
        }
    }

    /// Clients know this error by its words: they look for one or other of the first two clauses.
    fn overflow(tokens: u64, window: u64, param: &str, detail: impl std::fmt::Display) -> ApiError {
        let message = format!(
            "This model's maximum context length is {window} tokens, and the prompt is too long: {detail}"
        );
        ApiError {
            overflow: Some((tokens, window)),
            ..ApiError::bad_request(OVER_WINDOW, param, message)
        }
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

impl From<OverLimit> for ApiError {
    fn from(OverLimit { unit, limit, wait }: OverLimit) -> ApiError {
        let message = format!(
            "this tenant has reached its limit of {limit} {unit} a minute: try again in {wait}s"
        );
        let error = ApiError::new(StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded", message);
        ApiError { retry_after: wait, ..error }
    }
}

impl From<Shortage> for ApiError {
    fn from(shortage: Shortage) -> ApiError {
        let (status, code, message) = shortage.of_memory();
        ApiError::new(status, code, message)
    }
}

/// It has no body until [`Errors::write`] gives it one.
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, Extension(self)).into_response()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenants_limit_is_429_and_the_servers_is_503_and_both_say_when_to_retry() {
        let tenant = ApiError::of_rejection(Rejection::TenantQueueFull { limit: 1 }, "prompt");
        let server = ApiError::of_rejection(Rejection::QueueFull { limit: 1 }, "prompt");
        assert_eq!(Errors::of("/client/v4/").0(&tenant).1["errors"][0]["code"], 3040);
        for (error, status) in [(tenant, 429), (server, 503), (Failure::QueueTimeout.into(), 503)] {
            for path in ["/v1/completions", "/v1/messages", "/client/v4/accounts/a/ai/run/b"] {
                let response = Errors::of(path).write(error.clone().into_response());
                assert_eq!(response.status(), status);
                assert!(response.headers().contains_key(header::RETRY_AFTER));
            }
        }
    }

    #[test]
    fn a_message_never_repeats_much_of_a_request() {
        let error = ApiError::invalid(&"é".repeat(99_999), "is unknown");
        assert!(Errors::of("/").0(&error).1.to_string().len() < 3 * MAX_QUOTED);
    }
}
