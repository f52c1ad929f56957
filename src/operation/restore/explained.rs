//! A restore whose failure says why. runsc's standard error is the container's, so its complaint is taken from its `--log`.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::{Request, RestoreReport};
use crate::error::{ErrorKind, Fallback};
use crate::runsc::record::Record;
use crate::runsc::{Runsc, Status, error_log};
use crate::sys::leftovers::Scratch;

pub async fn run_with_complaint(
    runsc: &Runsc,
    request: &Request,
    on_fallback: &dyn Fn(&Fallback),
) -> Result<RestoreReport> {
    let scratch =
        Scratch::new(&std::env::temp_dir()).context("cannot make a scratch file; make room, or set TMPDIR")?;
    let path =
        runsc.globals.value("log").filter(|path| !path.is_empty()).map_or(scratch.path().join("log"), PathBuf::from);
    let before = path.metadata().map_or(0, |metadata| metadata.len());
    let report = super::run(&runsc.with_global("log", &path), request, on_fallback).await?;
    let complaint = File::open(&path).map(|log| error_log::read_from(log, before)).unwrap_or_default();
    Ok(RestoreReport { complaint, ..report })
}

/// For a detached one.
pub async fn run_or_explain(runsc: &Runsc, request: &Request) -> Result<RestoreReport> {
    let report = run_with_complaint(runsc, request, &Fallback::log).await?;
    report.failure().map_or(Ok(report), Err)
}

/// For an id that is free. Afterwards its container runs with all its memory, or there is none.
pub async fn run_to_the_end(runsc: &Runsc, request: &Request) -> Result<RestoreReport> {
    let (id, mut outcome) = (&request.id, run_or_explain(runsc, request).await);
    if outcome.is_ok()
        && !runsc.state(id).await.is_ok_and(|state| matches!(state.status, Status::Running | Status::Paused))
    {
        outcome = Err(anyhow::anyhow!(
            "{id:?} has ended as soon as it was restored; if it reads its input, give --pass-streams"
        ));
    }
    // Unless somebody else has taken the id meanwhile.
    if outcome.as_ref().is_err_and(|error| ErrorKind::of(error) != ErrorKind::Exists)
        && Record::exact(runsc, id).is_some()
    {
        let _ = runsc.delete(id).await;
    }
    outcome
}

impl RestoreReport {
    pub(crate) fn failure(&self) -> Option<anyhow::Error> {
        (!self.status.success())
            .then(|| anyhow::anyhow!("runsc restore has ended with {}: {}", self.status, self.complaint))
    }
}
