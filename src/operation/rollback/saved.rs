//! Replacing a container that has to end first. Its state waits in a snapshot until the new one is whole.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::{AS_IT_WAS, delete_and_restore};
use crate::error::WorkloadStuck;
use crate::gpu::bundle::user_bundle_of;
use crate::operation::checkpoint;
use crate::operation::restore::{Request, RestoreReport};
use crate::runsc::flags::Flags;
use crate::runsc::interfaces::Interfaces;
use crate::runsc::job::Job;
use crate::runsc::spec::Spec;
use crate::runsc::{Runsc, State, Status};
use crate::store::MANIFEST_FILE;
use crate::sys::files::random;

/// Each save has a directory of its own here, since an earlier one may be the only copy, and the rollback's target.
fn place(runsc: &Runsc, id: &str) -> Result<PathBuf> {
    let root = blake3::hash(std::path::absolute(runsc.root())?.as_os_str().as_encoded_bytes()).to_hex();
    Ok(runsc.context.settings().state_directory()?.join("rollbacks").join(format!("{id}-{}", &root[..8])))
}

pub fn existing_place(runsc: &Runsc, id: &str) -> Option<PathBuf> {
    place(runsc, id).ok().filter(|place| place.exists())
}

pub fn remove(runsc: &Runsc, id: &str) {
    let _ = place(runsc, id).map(fs::remove_dir_all);
}

pub async fn replace(
    runsc: &Runsc,
    old: &State,
    obstacle: &str,
    interfaces: Option<&Interfaces>,
    request: &Request,
) -> Result<RestoreReport> {
    let (id, place) = (&old.id, place(runsc, &old.id)?.join(format!("{:08x}", u32::from_ne_bytes(random()?))));
    let tidy = || drop((fs::remove_dir_all(&place), place.parent().map(fs::remove_dir)));
    let saved = save(runsc, old, &place, &request.directory).await;
    if saved.is_err() && !place.join(MANIFEST_FILE).exists() {
        tidy();
    }
    let bundle = saved.with_context(|| {
        format!(
            "the container has to be saved and ended first, because {obstacle}, and that has failed; to give up its \
             present state anyway, delete it and roll back with --bundle"
        )
    })?;
    let advice = format!(
        "{id:?} has ended, and its last state is whole in {}; mend the cause, and repeat the rollback to either snapshot \
         with --bundle {}",
        place.display(),
        bundle.display()
    );
    runsc.context.set_stall_advice(advice.clone());
    let failure = match delete_and_restore(runsc, interfaces, request).await {
        Ok(report) => return Ok(report),
        Err(failure) => failure,
    };
    runsc.context.begin_phase("go back", 0);
    let way_back = Request::detached(id.clone(), place.clone(), &bundle, request.streams.clone());
    if let Err(second) = delete_and_restore(runsc, interfaces, &way_back).await {
        let stuck = format!("{advice}; that state did not come back ({second:#}), and the rollback had failed");
        return Err(failure.context(WorkloadStuck(stuck)));
    }
    tidy();
    if old.status == Status::Paused {
        runsc.call("pause", id).await?;
    }
    Err(failure.context(AS_IT_WAS))
}

/// Returns the bundle that it can come back with.
async fn save(runsc: &Runsc, old: &State, place: &Path, relative: &Path) -> Result<PathBuf> {
    let bundle = user_bundle_of(old)?;
    check_way_back(runsc, old, &bundle)?;
    let above = place.parent().unwrap_or(place);
    DirBuilder::new().recursive(true).mode(0o711).create(above)?;
    let device = |path: &Path| path.metadata().ok().map(|facts| facts.dev());
    let parent = (device(relative) == device(above)).then(|| relative.into());
    let request = checkpoint::Request::left_running(&runsc.context, old.id.clone(), place.into())?;
    runsc.context.commit()?;
    checkpoint::run(runsc, &checkpoint::Request { leave_running: false, parent, ..request }).await.map(|_| bundle)
}

/// What would fail the second restore as well as the first.
fn check_way_back(runsc: &Runsc, old: &State, bundle: &Path) -> Result<()> {
    let spec = Spec::read(bundle)?;
    Job::create(runsc, &std::env::temp_dir())?;
    for source in spec.bound_sources(bundle).chain([spec.root_in(bundle)]) {
        ensure!(source.exists(), "{} has gone, so it could not be restored; put that back", source.display());
    }
    let has_passed_files = Flags::of_process(old.pid).is_some_and(|(.., words)| {
        words.iter().any(|word| word.to_string_lossy().trim_start_matches('-').starts_with("pass-fd"))
    });
    ensure!(!has_passed_files, "it has files from --pass-fd, which no restore can give it again");
    ensure!(spec.0["process"]["terminal"] != true, "it has a terminal, which a rollback cannot give it again");
    Ok(())
}
