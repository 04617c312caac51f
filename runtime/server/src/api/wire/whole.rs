//! A reply that is not streamed.
//!
//! Its text can be hundreds of times what its choices take in memory. So beyond its start, a choice
//! is written once to learn its length, and again when the client is ready for it.

use std::convert::Infallible;
use std::future::ready;
use std::sync::Arc;

use axum::body::Body;
use axum::http::header;
use axum::response::Response;
use futures_util::{StreamExt, stream};
use tokio::task::coop::consume_budget;

use super::object::GAP;
use super::{Reply, json_response};
use crate::api::dialects::Dialect;
use crate::api::error::ApiError;
use crate::api::run::{Part, Run};
use crate::room::charged;

/// Choices are kept as text until there is this much of it.
const START_BYTES: usize = 1 << 20;

pub(super) async fn respond(
    reply: Reply,
    dialect: Box<dyn Dialect>,
    mut run: Run,
) -> Result<Response, ApiError> {
    finish(&mut run).await?;
    let (usage, handoff) = (run.usage, run.offer.take().map(crate::split::params));
    let (parts, mut claim) = run.into_parts();
    let held = claim.amount();

    let turn = reply.turn(reply.text_bytes(0, &parts[0]) + dialect.held_bytes()).await;
    let mut start = turn.run(|| match dialect.whole(&reply, &parts[0], usage) {
        Some(whole) => whole.with_some("kv_transfer_params", handoff).end(),
        None => format!("[{GAP}]"),
    });
    let Some(gap) = start.find(GAP) else {
        claim.cover(start.capacity())?;
        return Ok(json_response(charged(start, claim)));
    };
    let end = start[gap + GAP.len_utf8()..].to_owned();
    start.truncate(gap);

    let (mut later, mut later_bytes, mut largest) = (Vec::new(), 0, 0);
    for (index, part) in parts.into_iter().enumerate() {
        if index > 0 {
            tokio::task::yield_now().await;
        }
        let text = choice(&reply, &*dialect, index, &part).await;
        if start.len() < START_BYTES {
            start.reserve_exact(text.len() + end.len());
            start.push_str(&text);
        } else {
            (later_bytes, largest) = (later_bytes + text.len(), largest.max(text.len()));
            later.push((index, part));
        }
        // One choice is written while the end of the last is still being sent.
        claim.cover(held + start.capacity() + end.len() + 2 * largest)?;
    }
    if later.is_empty() {
        start.push_str(&end);
        claim.cover(start.capacity())?;
        return Ok(json_response(charged(start, claim)));
    }

    let (length, claim) = (start.len() + later_bytes + end.len(), Arc::new(claim));
    let writer = Arc::new((reply, dialect));
    let later = stream::iter(later).then(move |(index, part)| {
        let writer = writer.clone();
        async move { choice(&writer.0, &*writer.1, index, &part).await }
    });
    let texts = stream::once(ready(start)).chain(later).chain(stream::once(ready(end)));
    let frames = texts.map(move |text| Ok::<_, Infallible>(charged(text, claim.clone())));
    let mut response = json_response(Body::from_stream(frames));
    response.headers_mut().insert(header::CONTENT_LENGTH, length.into());
    Ok(response)
}

async fn finish(run: &mut Run) -> Result<(), ApiError> {
    let mut outcome = Ok(());
    while !run.is_finished() {
        run.ready().await;
        outcome = run.advance().transpose().map(drop);
        consume_budget().await;
    }
    run.recorded().await;
    outcome
}

/// An item of the list of choices, with the comma before it.
async fn choice(reply: &Reply, dialect: &dyn Dialect, index: usize, part: &Part) -> String {
    reply.turn(reply.text_bytes(index, part)).await.run(|| {
        let object = dialect.choice(reply, index, part).end();
        [if index > 0 { "," } else { "" }, &object].concat()
    })
}
