//! Lets pages from chosen origins call the API. A preflight has no key, so this is outside the gate.

use std::time::Duration;

use axum::http::{HeaderName, HeaderValue, Method, Uri};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::accounts::RATE_HEADERS;

const ANY: &str = "*";

/// How long a browser may remember a preflight.
const PREFLIGHT_TIME: Duration = Duration::from_secs(600);

/// An origin as browsers write it, or `*`.
pub fn origin(text: &str) -> Result<HeaderValue, &'static str> {
    let text = text.trim().to_lowercase();
    let as_sent = |uri: Uri| {
        let (scheme, authority) = (uri.scheme_str()?, uri.authority()?.as_str());
        let is_bare =
            uri.path_and_query().is_none_or(|it| it == "/") && !text.contains(['@', '*', '#']);
        let usual_port = if scheme == "https" { ":443" } else { ":80" };
        let authority = authority.strip_suffix(usual_port).unwrap_or(authority);
        is_bare.then(|| format!("{scheme}://{authority}"))
    };
    let origin = if text == ANY { Some(ANY.into()) } else { text.parse().ok().and_then(as_sent) };
    let origin = origin.and_then(|origin| origin.parse().ok());
    origin.ok_or("expected an origin such as https://chat.example.com, with no path, or *")
}

/// Keys travel in headers, so cookies are never allowed.
pub(super) fn layer(origins: &[HeaderValue]) -> CorsLayer {
    let is_open = origins.iter().any(|origin| origin == ANY);
    let others = ["x-request-id", "request-id", "x-client-request-id", "retry-after"];
    let exposed = others.iter().chain(RATE_HEADERS.as_flattened()).copied();
    CorsLayer::new()
        .allow_origin(if is_open {
            AllowOrigin::any()
        } else {
            AllowOrigin::list(origins.to_vec())
        })
        .allow_methods([Method::GET, Method::POST, Method::PUT])
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers(Vec::from_iter(exposed.map(HeaderName::from_static)))
        .max_age(PREFLIGHT_TIME)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_origin_is_read_as_people_type_it_and_kept_as_browsers_send_it() {
        for (typed, sent) in [
            (" HTTPS://Chat.Example.com:443/", "https://chat.example.com"),
            ("http://localhost:8080", "http://localhost:8080"),
            ("http://[::1]:80", "http://[::1]"),
            ("*", "*"),
        ] {
            assert_eq!(origin(typed).unwrap(), sent);
        }
        for wrong in
            ["", "null", "example.com", "https://a.com/chat", "https://*.a.com", "http://a?b"]
        {
            assert!(origin(wrong).is_err(), "{wrong}");
        }
    }
}
