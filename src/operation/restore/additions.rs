//! Adding back to a spec exactly what the image was saved with.
//!
//! runsc restores only into the same mounts, and remembers a mapped library by its path without
//! checking its contents. So the programs must be the old ones, byte for byte.

use std::path::Path;

use anyhow::{Result, anyhow, bail};

use super::Target;
use crate::error::Incompatible;
use crate::gpu::bundle::Bundle;
use crate::gpu::programs;
use crate::gpu::{loading, topology};
use crate::operation::facts::Facts;
use crate::runsc::Runsc;
use crate::runsc::header::Header;
use crate::runsc::spec::CHOICE_ANNOTATION;
use crate::store::Snapshot;

/// For a snapshot that holds this container's programs.
pub fn from_snapshot(
    runsc: &Runsc,
    target: &Target,
    snapshot: &Snapshot,
    facts: &Facts,
    header: Option<&Header>,
) -> Result<Option<Bundle>> {
    if !facts.gpu_hooks {
        return Ok(None);
    }
    let spec = target.spec.as_ref().map_err(|error| anyhow!("{error:#}"))?;
    if !facts.are_about(spec) {
        return Ok(None);
    }
    let Some(bundle) = add(runsc, target, header, |directory| programs::extract(snapshot, directory))? else {
        return Ok(None);
    };
    let cpu = &spec.0["linux"]["resources"]["cpu"];
    let cores = cpu["quota"].as_u64().and_then(|quota| quota.checked_div(cpu["period"].as_u64().unwrap_or(100_000)));
    let moves = (facts.gpus.as_slice(), &*topology::of(spec));
    let cores = cores.map(|cores| cores.max(1));
    let prepare = |buffers| {
        loading::prepare(&bundle.exchange(), snapshot, (buffers, facts.gpu_hand_over), moves, cores, target.loads_first)
    };
    match facts
        .gpu_buffers
        .iter()
        .try_for_each(prepare)
        .and_then(|()| Ok(bundle.set_sequential(facts.cuda_sequential)?))
        .and_then(|()| Ok(bundle.suspension().set_resume_due(facts.gpu_suspended)?))
    {
        Err(error) if target.existing.is_none() => bundle.remove().and(Err(error)),
        outcome => outcome.map(|()| Some(bundle)),
    }
}

/// For an image that only names its programs.
pub fn by_digest(runsc: &Runsc, target: &Target, header: Option<&Header>, image: &Path) -> Result<Option<Bundle>> {
    let exported = image.join(crate::operation::convert::PROGRAMS);
    let digest =
        header.zip(target.spec.as_ref().ok()).and_then(|(header, spec)| header.programs(spec.container_name()));
    digest.map_or(Ok(None), |digest| {
        add(runsc, target, header, |directory| {
            programs::install_by_digest(&runsc.context, directory, &digest, Some(&exported))
        })
    })
}

fn add(
    runsc: &Runsc,
    target: &Target,
    header: Option<&Header>,
    install: impl FnOnce(&Path) -> Result<()>,
) -> Result<Option<Bundle>> {
    let Ok(spec) = &target.spec else { return Ok(None) };
    match &target.existing {
        None => {
            let saved = header.and_then(|header| header.spec(spec.container_name()));
            Bundle::create(runsc, &target.id, spec.clone(), saved.as_ref(), &target.bundle, install).map(Some)
        }
        Some(state) => {
            super::require_unstarted(state)?;
            let Some(bundle) = Bundle::of(state)? else {
                bail!(Incompatible(format!(
                    "the image was saved with GPU hooks that the container {:?} lacks; delete it and let `restore` \
                     create it, or create it with the annotation {CHOICE_ANNOTATION}=on",
                    state.id
                )))
            };
            install(&bundle.programs()).map(|()| Some(bundle))
        }
    }
}
