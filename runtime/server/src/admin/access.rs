//! Who may read the admin address. A tenant's key never does, whatever else it is.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State as Shared};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use plimsoll_tenancy::Watched;
use plimsoll_tenancy::keys::{Digest, Keys};

use super::Admin;
use crate::http;

pub(super) async fn pass(
    Shared(admin): Shared<Arc<Admin>>,
    request: Request,
    next: Next,
) -> Response {
    let headers = request.headers();
    let secret = password(headers).or_else(|| http::secret(headers).map(Digest::of));
    let find = |keys: &Option<Arc<Watched<Keys>>>| keys.as_ref()?.current().find(&secret?).cloned();
    let refusal = if find(&admin.state.guards.keys).is_some() {
        "a tenant's key does not open this address\n"
    } else if admin.keys.is_some() && find(&admin.keys).is_none_or(|key| key.has_expired()) {
        "send a key of --admin-keys, as a bearer token or as the password of any user\n"
    } else if admin.keys.is_none() && !names_loopback(headers) {
        "without --admin-keys, this address answers only as localhost or a loopback address\n"
    } else {
        return next.run(request).await;
    };
    let challenge = [(header::WWW_AUTHENTICATE, r#"Basic realm="Plimsoll""#)];
    (StatusCode::UNAUTHORIZED, challenge, refusal).into_response()
}

/// How a browser sends a key.
fn password(headers: &HeaderMap) -> Option<Digest> {
    let (scheme, pair) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let pair =
        BASE64_STANDARD.decode(pair).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    pair.splitn(2, |&byte| byte == b':').nth(1).map(Digest::of)
}

/// Otherwise any site that the operator visits could point a name of its own at this address.
fn names_loopback(headers: &HeaderMap) -> bool {
    let host = headers.get(header::HOST).and_then(|it| Authority::try_from(it.as_bytes()).ok());
    host.is_some_and(|host| {
        let address = host.host().trim_matches(['[', ']']).parse::<IpAddr>();
        host.host().eq_ignore_ascii_case("localhost") || address.is_ok_and(|it| it.is_loopback())
    })
}
