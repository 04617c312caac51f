//! What every request passes: it gets an id, shows its key, and leaves a line in the log.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{MatchedPath, Request, State as Shared};
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use plimsoll_engine::Tenant;
use plimsoll_tenancy::keys::{Digest, Key, Terms};

use super::body::{Counted, InFlight};
use super::connection::Surplus;
use super::open;
use super::seats::{Occupied, Seat};
use super::trace::{CLIENT_REQUEST_ID, REQUEST_ID, Trace};
use crate::api::{ANTHROPIC_VERSION, Errors};
use crate::room::{Refusal, Shortage};
use crate::state::{Caller, State};

const API_KEY: &str = "x-api-key";

pub(super) async fn pass(
    Shared(state): Shared<Arc<State>>,
    mut request: Request,
    next: Next,
) -> Response {
    let arrived = Instant::now();
    // The route's pattern is ours. The path is the client's text, and is never logged.
    let route = request.extensions().get::<MatchedPath>().cloned();
    let route = route.as_ref().map_or("none", MatchedPath::as_str);
    let key = authenticate(&state, request.headers());
    if let Ok((key, _)) = &key {
        request.extensions_mut().insert(key.tenant.clone());
    }
    if open::PATHS.contains(&route) && matches!(*request.method(), Method::GET | Method::HEAD) {
        return next.run(request).await;
    }

    let mut random = [0; 16];
    if getrandom::fill(&mut random).is_err() {
        return StatusCode::INTERNAL_SERVER_ERROR.into_response();
    }
    let request_id: Arc<str> = format!("{:032x}", u128::from_ne_bytes(random)).into();
    let trace = Trace::of(request.headers(), |text| is_key(&state, text));
    // Counted before the look at draining, so that a drain either waits for it or refuses it.
    let in_flight = Counted::new(&state.metrics.in_flight);

    let errors = Errors::of(request.uri().path());
    let is_anthropics = request.headers().contains_key(ANTHROPIC_VERSION);
    let tenant = key.as_ref().ok().map(|(key, _)| key.tenant.name.clone());
    let tickets = tenant.as_ref().and_then(|tenant| state.split.watch(tenant, &mut request));
    let seated = key.and_then(|key| Ok((seat(&state, &request, &key.0.tenant)?, key)));
    let (mut occupied, mut metered) = (None, None);
    let response = match seated {
        Ok((seat, (Key { tenant, id: key_id, terms, .. }, secret))) => {
            let account = state.accounts.of(&tenant.name);
            metered = Some((account.budget.clone(), terms));
            occupied = Some(seat);
            let (request_id, trace) = (request_id.clone(), trace.clone());
            let caller = Caller {
                tenant,
                terms,
                account,
                key_id,
                secret,
                request_id,
                trace,
                arrived,
                tickets,
            };
            request.extensions_mut().insert(caller);
            next.run(request).await
        }
        Err((status, code, message)) => super::refuse(request, status, code, &message).await,
    };

    let mut response = errors.write(response);
    if let Some((budget, terms)) = metered {
        budget.describe(terms, response.headers_mut());
    }
    let status = response.status().as_u16();
    state.metrics.responses.get_or_create(&[("status", status)]).inc();
    let (request_id, tenant) = (&*request_id, tenant.as_deref());
    let Trace { client_request_id, traceparent } = trace;
    if status >= 400 || client_request_id.is_some() {
        tracing::info!(
            request_id,
            client_request_id,
            traceparent,
            tenant,
            route,
            status,
            "responded"
        );
    } else {
        tracing::debug!(request_id, tenant, route, status, "responded");
    }
    for name in [REQUEST_ID].into_iter().chain(is_anthropics.then_some("request-id")) {
        response.headers_mut().insert(name, request_id.parse().expect("hex is a header value"));
    }
    if let Some(Ok(id)) = client_request_id.map(|id| id.parse()) {
        response.headers_mut().insert(CLIENT_REQUEST_ID, id);
    }
    response.extensions_mut().insert(InFlight { _held: Arc::new((in_flight, occupied)) });
    response
}

fn authenticate(state: &State, headers: &HeaderMap) -> Result<(Key, Option<Digest>), Refusal> {
    let Some(keys) = &state.guards.keys else {
        let (tenant, terms) = (Tenant::named("anonymous"), Terms::default());
        return Ok((Key { tenant, id: "none".into(), terms, expires: None }, None));
    };
    let refusal = |message: &str| (StatusCode::UNAUTHORIZED, "invalid_api_key", message.into());
    let secret = secret(headers).ok_or_else(|| {
        refusal("send one key, as `Authorization: Bearer KEY` or `x-api-key: KEY`")
    })?;
    let secret = Digest::of(secret);
    let key =
        keys.current().find(&secret).cloned().ok_or_else(|| refusal("the API key is not valid"))?;
    if key.has_expired() {
        return Err(refusal("the API key has expired"));
    }
    Ok((key, Some(secret)))
}

fn is_key(state: &State, text: &str) -> bool {
    let keys = state.guards.keys.as_ref();
    keys.is_some_and(|keys| keys.current().find(&Digest::of(text.as_bytes())).is_some())
}

/// With two headers, a gateway and this server might each believe a different one. So there is
/// one of a kind, and `x-api-key` counts only where there is no `Authorization`.
pub fn secret(headers: &HeaderMap) -> Option<&[u8]> {
    let only = |name: &str| {
        let mut values = headers.get_all(name).iter();
        values.next().filter(|_| values.next().is_none()).map(|value| value.as_bytes())
    };
    if !headers.contains_key(header::AUTHORIZATION) {
        return only(API_KEY).map(<[u8]>::trim_ascii);
    }
    let (scheme, secret) =
        only(header::AUTHORIZATION.as_str())?.split_at_checked("bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"bearer ").then(|| secret.trim_ascii())
}

fn seat(state: &State, request: &Request, tenant: &Tenant) -> Result<Occupied, Refusal> {
    let extensions = request.extensions();
    if state.is_draining() {
        Err((StatusCode::SERVICE_UNAVAILABLE, "unavailable", "the server is stopping".into()))
    } else if extensions.get::<Surplus>().is_some() {
        Err(Shortage::Tenant(state.room.connections.total()).of_connections())
    } else {
        let seat = extensions.get::<Arc<Seat>>().expect("a connection gives its requests its seat");
        seat.occupy(&state.room, &tenant.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(name: &'static str, values: &[&str]) -> HeaderMap {
        values.iter().map(|value| (name.parse().unwrap(), value.parse().unwrap())).collect()
    }

    #[test]
    fn a_key_is_exactly_one_bearer_token() {
        let secret = |values| secret(&headers("authorization", values)).map(<[u8]>::to_vec);
        assert_eq!(secret(&["bearer  k "]), Some(b"k".to_vec()));
        for wrong in [&[][..], &["k"], &["Basic kkkk"], &["Bearerkk"], &["Bearer k", "Bearer j"]] {
            assert_eq!(secret(wrong), None);
        }
    }

    #[test]
    fn an_api_key_header_counts_only_alone() {
        let mut both = headers(API_KEY, &["k"]);
        assert_eq!(
            (secret(&both), secret(&headers(API_KEY, &["k", "j"]))),
            (Some(&b"k"[..]), None)
        );
        both.extend(headers("authorization", &["Bearer j"]));
        assert_eq!(secret(&both), Some(&b"j"[..]));
    }
}
