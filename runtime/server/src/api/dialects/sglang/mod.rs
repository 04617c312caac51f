//! SGLang's `/generate`, and the routes around it.

mod control;
mod info;
mod write;

use std::sync::Arc;

use axum::Router;
use axum::routing::MethodFilter;
use serde_json::{Map, Value};

use super::Read;
use crate::api::error::ApiError;
use crate::api::generating_on;
use crate::api::request::{
    Answer, Conventions, Decoding, Field, Fields, Inputs, Job, Model, Options, alternatives,
};
use crate::state::State;

pub(in crate::api) use info::routes as open_routes;

const CONVENTIONS: Conventions = Conventions {
    temperature: None,
    max_temperature: 100.0,
    max_tokens: Some(128),
    min_max_tokens: 0,
};

/// What a router adds about logging and placement, which cannot change an answer.
const HINTS: [&str; 8] = [
    "bootstrap_pair_key",
    "decode_tp_size",
    "disagg_prefill_dp_rank",
    "kv_hints",
    "log_metrics",
    "no_logs",
    "routed_dp_rank",
    "routed_experts_start_len",
];

/// The fields of `sampling_params` that hold for a whole request, as the answer's form does.
const SHARED: [&str; 3] = ["n", "min_new_tokens", "min_tokens"];

pub(super) fn routes() -> Router<Arc<State>> {
    let generate = generating_on(MethodFilter::POST.or(MethodFilter::PUT), read);
    control::routes().route("/generate", generate)
}

pub(in crate::api) fn read(mut fields: Fields, model: &Model) -> Read {
    // The gateway writes this where a client gave no name.
    let name = model.named(fields.take("model")?.filter(|name: &String| name != "unknown"))?;
    let inputs = inputs(&mut fields)?;
    let (mut decodings, answer, interval) = sampling_params(&mut fields, inputs.count(), model)?;
    // This is how the gateway asks a prefill worker for one token.
    if let Some(cap) = fields.take::<u32>("max_tokens")? {
        for decoding in &mut decodings {
            decoding.asked_tokens = Some(decoding.asked_tokens.map_or(cap, |own| own.min(cap)));
            decoding.min_tokens = decoding.min_tokens.min(cap);
        }
    }

    let mut options = Options::around(decodings, &mut fields)?;
    let is_list = inputs.is_list || options.n() > 1;
    // In SGLang the highest goes first.
    options.priority = -options.priority;
    (options.token_ids, options.reports_abort) = (true, true);
    options.takes_tickets &= !is_list;
    for name in ["return_logprob", "top_logprobs_num"] {
        fields.fold_equal(name)?;
    }
    let top = alternatives(&mut fields, "top_logprobs_num")?.unwrap_or(0);
    options.logprobs = fields.take("return_logprob")?.unwrap_or(false).then_some(top);
    let starts = starts(&mut fields, inputs.count())?;
    options.prompt_logprobs = options.logprobs.filter(|_| starts.iter().any(Option::is_some));
    let with_text = fields.take("return_text_in_logprobs")?.unwrap_or(false);
    fields.pass_over(&HINTS);
    fields.finish()?;

    let (input, n) = (inputs.param, options.n());
    let job =
        Job::raw(name, (input, inputs.encode(n, true, model)?), options, answer.as_ref(), model)?;
    Ok((job, Box::new(write::Generate::new(is_list, starts, with_text, interval))))
}

fn inputs(fields: &mut Fields) -> Result<Inputs, ApiError> {
    let is_text = |value: &Value| value.is_string() || value[0].is_string();
    match (fields.take::<Value>("text")?, fields.take::<Value>("input_ids")?) {
        (Some(text), None) if is_text(&text) => Inputs::read(text, "text"),
        (None, Some(ids)) if !is_text(&ids) => Inputs::read(ids, "input_ids"),
        (Some(_), None) => Err(fields.invalid("text", "must be a string or a list of strings")),
        (None, Some(_)) => Err(fields.invalid("input_ids", "must be token ids or a list of those")),
        _ => Err(fields.invalid("text", "or `input_ids` is required, but not both")),
    }
}

/// One for all the prompts or one for each, the form of the answers, and the tokens in an event.
fn sampling_params(
    fields: &mut Fields,
    prompts: usize,
    model: &Model,
) -> Result<(Vec<Decoding>, Option<Answer>, usize), ApiError> {
    const NAME: &str = "sampling_params";
    let each = match fields.take(NAME)?.unwrap_or_else(|| Map::new().into()) {
        Value::Array(each) if each.len() != prompts => {
            return Err(fields.invalid(NAME, format!("must be one object, or a list of {prompts}")));
        }
        Value::Array(each) => {
            let differs = |name: &&str| each.iter().any(|one| one[*name] != each[0][*name]);
            if let Some(name) = SHARED.into_iter().chain(Answer::fields()).find(differs) {
                return Err(fields.invalid(NAME, format!("must all have the same `{name}`")));
            }
            each.into_iter().enumerate().map(|(at, one)| (format!("{NAME}[{at}]"), one)).collect()
        }
        one => vec![(NAME.to_owned(), one)],
    };
    let (mut decodings, mut answer, mut interval) = (Vec::new(), None, 1);
    for (path, value) in each {
        let mut params = Fields::at(path, value)?;
        let is_unlimited = params.peek("max_new_tokens").is_some_and(Value::is_null);
        params.rename("max_new_tokens", "max_tokens")?;
        params.rename("min_new_tokens", "min_tokens")?;
        params.rename("sampling_seed", "seed")?;
        let max_tokens = CONVENTIONS.max_tokens.filter(|_| !is_unlimited);
        decodings.push(Decoding::read(
            &mut params,
            model,
            &Conventions { max_tokens, ..CONVENTIONS },
        )?);
        answer = Answer::read(&mut params, None)?;
        interval = params.take::<u32>("stream_interval")?.map_or(interval, |it| it as usize);
        params.finish()?;
    }
    Ok((decodings, answer, interval))
}

/// From where each prompt is scored. A negative number asks for none of it.
fn starts(fields: &mut Fields, prompts: usize) -> Result<Vec<Option<usize>>, ApiError> {
    let given = fields.take::<Value>("logprob_start_len")?.unwrap_or((-1).into());
    let starts = match given {
        Value::Array(each) if each.len() == prompts => Vec::from_json(each.into()),
        one => i128::from_json(one).map(|start| vec![start; prompts]),
    };
    let wrong = || fields.invalid("logprob_start_len", "must be a whole number, or one a prompt");
    Ok(starts.ok_or_else(wrong)?.into_iter().map(|start| start.try_into().ok()).collect())
}
