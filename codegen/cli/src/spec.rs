//! The commands that read a spec.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use plimsoll_codegen::{measure, read, typical_load};
use plimsoll_dsl::load::Load;
use plimsoll_dsl::plan::{Plan, Processor};
use plimsoll_dsl::{Diagnostics, Examined, MAX_FILE_BYTES, report};
use serde_json::{Value, json};

use crate::{Choice, complain, print, show};

/// The plans and the errors, after any warnings have been shown.
fn examine(spec: &Path) -> (Vec<Plan>, Option<Diagnostics>) {
    let found = plimsoll_dsl::examine(spec, &mut read, measure);
    found.warnings.iter().for_each(show);
    (found.checked, found.errors)
}

impl Choice {
    /// The plan, if the whole file has no errors: the macro asks the same.
    pub fn checked(&self) -> Result<Plan> {
        match examine(&self.spec) {
            (_, Some(errors)) => Err(errors.into()),
            (plans, None) => self.among(plans),
        }
    }

    fn among(&self, plans: Vec<Plan>) -> Result<Plan> {
        let hint = if plans.len() > 1 { " with --deployment" } else { "" };
        plimsoll_dsl::select(plans, self.deployment.as_deref())
            .map_err(|reason| anyhow!("{}: {reason}{hint}", self.spec.display()))
    }
}

pub fn check(spec: &Path) -> Result<()> {
    let (plans, errors) = examine(spec);
    match errors {
        Some(errors) => Err(errors.into()),
        None if plans.is_empty() => print(&format!("{}: ok, with no deployment", spec.display())),
        None => print(&format!("{}: ok ({})", spec.display(), names(&plans).join(", "))),
    }
}

pub fn check_as_json(spec: &Path) -> Result<()> {
    let Examined { checked, errors, warnings } = plimsoll_dsl::examine(spec, &mut read, measure);
    let mut all = verdict(json!({ "deployments": names(&checked) }), errors.as_ref());
    all["warnings"] = warnings.as_ref().map_or(json!([]), Diagnostics::json);
    print(&format!("{all:#}"))?;
    errors.map_or(Ok(()), |_| bail!("{} has errors", spec.display()))
}

fn names(plans: &[Plan]) -> Vec<&str> {
    plans.iter().map(|plan| plan.name.as_str()).collect()
}

/// A deployment that does not fit is shown too, before the errors that say what would.
pub fn plan(choice: &Choice, length: Option<u64>, as_json: bool) -> Result<()> {
    let (plans, errors) = examine(&choice.spec);
    // With errors, some deployments may be missing from `plans`, and the errors are the news.
    let plan = match choice.among(plans) {
        Err(reason) if errors.is_none() => return Err(reason),
        plan => plan.ok(),
    };
    let plan = plan.map(|plan| load(&plan, length).map(|load| (plan, load))).transpose()?;
    if as_json {
        let figures =
            plan.map_or(Ok(json!({})), |(plan, load)| report::json(&plan, &load).parse())?;
        let all = if errors.is_some() { verdict(figures, errors.as_ref()) } else { figures };
        print(&format!("{all:#}"))?;
    } else if let Some((plan, load)) = plan {
        print(&report::table(&plan, &load))?;
    }
    errors.map_or(Ok(()), |errors| Err(errors.into()))
}

fn load(plan: &Plan, length: Option<u64>) -> Result<Load> {
    let (mut load, context) = (typical_load(plan), plan.workers[0].promise.context.0);
    load.length.0 = length.unwrap_or(load.length.0);
    ensure!(load.length.0 <= context, "--length is more than the context of {context} tokens");
    Ok(load)
}

fn verdict(mut object: Value, errors: Option<&Diagnostics>) -> Value {
    object["ok"] = errors.is_none().into();
    object["errors"] = errors.map_or(json!([]), Diagnostics::json);
    object
}

pub fn format(specs: &[PathBuf], only_check: bool) -> Result<()> {
    let outcomes = specs.iter().map(|spec| format_one(spec, only_check).inspect_err(complain));
    let failed = outcomes.filter(Result::is_err).count();
    ensure!(failed == 0, "not formatted: {failed} of {} files", specs.len());
    Ok(())
}

fn format_one(spec: &Path, only_check: bool) -> Result<()> {
    let name = spec.display();
    let bytes = read(spec).with_context(|| format!("cannot read {name}"))?;
    let tidy = plimsoll_dsl::format(spec, &bytes)?;
    if tidy.as_bytes() == bytes {
        return Ok(());
    }
    ensure!(!only_check, "{name} is not in the canonical form");
    ensure!(tidy.len() <= MAX_FILE_BYTES, "{name} would be too large for a spec once formatted");
    replace(spec, &tidy).with_context(|| format!("cannot write {name}"))
}

/// All or nothing, through any link, and with the file's permissions.
fn replace(path: &Path, text: &str) -> Result<()> {
    let path = fs::canonicalize(path)?;
    let permissions = fs::metadata(&path)?.permissions();
    ensure!(!permissions.readonly(), "it is read-only");
    let mut new = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
    new.write_all(text.as_bytes())?;
    new.as_file().set_permissions(permissions)?;
    new.persist(path)?;
    Ok(())
}

pub fn emit_rust(choice: &Choice) -> Result<()> {
    let tokens = plimsoll_codegen::rust::emit(&choice.checked()?).map_err(anyhow::Error::msg)?;
    print(&prettyplease::unparse(&syn::parse2(tokens)?))
}

pub fn emit_cuda(choice: &Choice) -> Result<()> {
    let mut plan = choice.checked()?;
    plan.workers.dedup_by(|decode, prefill| decode.target == prefill.target);
    for worker in &plan.workers {
        let name = &plan.name;
        ensure!(
            worker.target.processor != Processor::Cpu,
            "`{name}` runs on a CPU, so it has no CUDA"
        );
        if plan.workers.len() > 1 {
            print(&format!("// The {} worker's translation unit.", worker.role.name()))?;
        }
        print(&plimsoll_codegen::cuda::source(&plan.model, &worker.target))?;
    }
    Ok(())
}
