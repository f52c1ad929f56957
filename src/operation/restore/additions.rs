//! Adding back to a spec exactly what the image was saved with.
//!
//! runsc restores only into the same mounts, and remembers a mapped library by its path without
//! checking its contents. So the programs must be the old ones, byte for byte.

use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use runsc_hooks::control::PROGRAMS_DIRECTORY;

use super::Target;
use crate::error::Incompatible;
use crate::gpu::bundle::Bundle;
use crate::gpu::programs;
use crate::gpu::{loading, topology};
use crate::operation::facts::Facts;
use crate::runsc::Runsc;
use crate::runsc::additions::Programs;
use crate::runsc::header::Header;
use crate::runsc::record::Record;
use crate::runsc::spec::{CHOICE_ANNOTATION, Spec};
use crate::store::Snapshot;

/// For a snapshot that holds this container's GPU hooks.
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
    let extract = |directory: &Path| programs::extract(Programs::Gpu, None, snapshot, directory);
    let Some(bundle) = add(runsc, target, Programs::Gpu, header, extract)? else {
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

/// For any other image, by what its saved spec names.
pub fn by_header(
    runsc: &Runsc,
    target: &Target,
    header: Option<&Header>,
    (image, snapshot): (&Path, Option<&Snapshot>),
) -> Result<Option<Bundle>> {
    let Ok(spec) = &target.spec else { return Ok(None) };
    if let (Some(state), Some((Programs::Clones, _))) = (&target.existing, spec.programs()) {
        // The image may lack the library, and what `exec` starts needs none, since it is in no clone.
        let unload = |record: &mut serde_json::Value| {
            let mut own = Spec(record["spec"].take());
            own.unload(Programs::Clones);
            record["spec"] = own.0;
        };
        super::require_unstarted(state)?;
        Record::exact(runsc, &state.id).iter().try_for_each(|record| record.change(unload))?;
    }
    let container = spec.container_name();
    let Some((kind, digest)) = header.and_then(|header| header.programs(container)) else { return Ok(None) };
    // As with the additions of an export.
    let has_own = spec.mount_at(PROGRAMS_DIRECTORY.as_ref()).is_some() && Bundle::open(&target.bundle).is_none();
    if kind == Programs::Clones && has_own && target.existing.is_some() {
        return Ok(None);
    }
    let exported = image.join(crate::operation::convert::PROGRAMS);
    add(runsc, target, kind, header, |directory| {
        match snapshot.filter(|snapshot| programs::are_in(kind, container, snapshot)) {
            Some(snapshot) => programs::extract(kind, container, snapshot, directory),
            None => programs::install_by_digest(&runsc.context, directory, (kind, &digest), Some(&exported)),
        }
    })
}

fn add(
    runsc: &Runsc,
    target: &Target,
    kind: Programs,
    header: Option<&Header>,
    install: impl FnOnce(&Path) -> Result<()>,
) -> Result<Option<Bundle>> {
    let Ok(spec) = &target.spec else { return Ok(None) };
    let Some(state) = &target.existing else {
        let saved = header.filter(|_| kind == Programs::Gpu).and_then(|header| header.spec(spec.container_name()));
        let (mut spec, root) = (spec.clone(), spec.root_in(&target.bundle));
        let no_place = || {
            format!(
                "the image was saved with a mount at {PROGRAMS_DIRECTORY}, which cannot be made in {}; add that directory to it",
                root.display()
            )
        };
        ensure!(kind == Programs::Gpu || spec.has_mount_point(&target.bundle), Incompatible(no_place()));
        // With the mount of an export, all clones would have one number.
        spec.remove_programs();
        return Bundle::create(runsc, &target.id, (spec, kind), saved.as_ref(), &target.bundle, install).map(Some);
    };
    super::require_unstarted(state)?;
    let has_them = spec.programs().is_some_and(|(own, _)| own == kind);
    let Some(bundle) = Bundle::of_either_kind(state)?.filter(|_| has_them) else {
        let (what, remedy) = match kind {
            Programs::Gpu => ("GPU hooks", format!("with the annotation {CHOICE_ANNOTATION}=on")),
            Programs::Clones => ("runsnap's library", "with `runsnap create` and the saved spec".into()),
        };
        bail!(Incompatible(format!(
            "the image was saved with {what} that the container {:?} lacks; delete it and let `restore` create it, \
             or create it {remedy}",
            state.id
        )))
    };
    install(&bundle.programs()).map(|()| Some(bundle))
}
