//! The one place where a request reaches the engine. Admission alone decides whether it fits.

use plimsoll_engine::{Request, Sampling, Sink, Submitted};
use plimsoll_handoff::Offer;

use crate::api::error::ApiError;
use crate::api::request::{Job, Prompt};
use crate::grammars::Guide;
use crate::state::{Caller, State};

pub(super) fn submit(
    state: &State,
    caller: &Caller,
    job: &Job,
    guide: impl FnMut(u32) -> Option<Guide>,
    sink: impl Sink + 'static,
) -> Result<(Submitted, Option<Offer>), ApiError> {
    let fresh_seed = getrandom::u64().map_err(ApiError::internal)?;
    let room = state.engine.window(&caller.tenant) as usize;
    let (requests, options) = (sequences(job, room, fresh_seed, guide), &job.options);
    let params = options.kv_transfer_params.as_ref();
    let admitted =
        state.split.admit(&state.engine, caller, requests, params, options.takes_tickets);
    let (mut admitted, offer) =
        admitted.map_err(|rejection| ApiError::of_rejection(rejection, job.input))?;
    admitted.set_priority(options.priority);
    admitted.set_min_tokens(options.decoding(0).min_tokens);
    Ok((state.engine.submit(admitted, sink), offer))
}

/// With a seed, each prompt of a list is answered as it would be alone. Without one, equal prompts
/// draw independently.
fn sequences(
    job: &Job,
    room: usize,
    fresh_seed: u64,
    mut guide: impl FnMut(u32) -> Option<Guide>,
) -> Vec<Request> {
    let options = &job.options;
    let sequence = |(prompt, place, choice): (&Prompt, usize, u32)| {
        let decoding = options.decoding(place);
        let max_tokens = decoding.max_tokens(prompt, room);
        Request {
            prompt: prompt.ids.clone(),
            max_tokens,
            score_prompt: options.echo && options.logprobs.is_some()
                || options.prompt_logprobs.is_some(),
            logprobs: options.logprobs.max(options.prompt_logprobs),
            sampling: Sampling {
                seed: decoding.seed.unwrap_or(fresh_seed.wrapping_add(place as u64)),
                choice,
                ..decoding.sampling.clone()
            },
            stop_tokens: decoding.stop_tokens.clone(),
            cache_salt: options.cache_salt.clone(),
            constraint: guide(max_tokens).map(|guide| Box::new(guide) as _),
        }
    };
    job.choices().map(sequence).collect()
}
