//! Adding back to a spec exactly what the image was saved with.
//!
//! runsc restores only into the same mounts, and remembers a mapped library by its path without
//! checking its contents. So the programs must be the old ones, byte for byte.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail};

use super::Request;
use crate::disk::Restrictions;
use crate::error::Incompatible;
use crate::facts::Facts;
use crate::gpu::{loading, topology};
use crate::runsc::bundle::{self, Bundle};
use crate::runsc::spec::{CHOICE_ANNOTATION, Spec};
use crate::runsc::{Runsc, programs, stock_image};
use crate::store::{Loader, Snapshot};

pub struct Additions {
    pub bundle: Bundle,
}

impl Additions {
    pub async fn for_snapshot(
        runsc: &Runsc,
        request: &Request,
        snapshot: &Arc<Snapshot>,
        facts: &Facts,
    ) -> Result<Option<Self>> {
        if !facts.gpu_hooks {
            return Ok(None);
        }
        let install = |directory: &Path| {
            let loader = Loader::start(snapshot.clone(), Restrictions::from_environment()?)?;
            let extract =
                |name| programs::install(directory, name, |file| loader.extract(&programs::stream_name(name), file));
            programs::NAMES.into_iter().try_for_each(extract)
        };
        let wanted = |spec: &Spec| (spec.container_name() == facts.container_name.as_deref()).then_some(install);
        let Some((additions, spec)) = Self::add(runsc, request, wanted).await? else { return Ok(None) };
        if let Some(buffers) = &facts.gpu_buffers {
            let cpu = &spec.0["linux"]["resources"]["cpu"];
            let cores =
                cpu["quota"].as_u64().and_then(|quota| quota.checked_div(cpu["period"].as_u64().unwrap_or(100_000)));
            let moves = (facts.gpus.as_slice(), &*topology::of(&spec));
            if let Err(error) = loading::prepare(
                &additions.bundle.exchange(),
                snapshot,
                buffers,
                moves,
                cores.map(|cores| cores.max(1)),
            ) {
                additions.bundle.remove_unless_used(runsc, &request.id).await;
                return Err(error);
            }
        }
        Ok(Some(additions))
    }

    pub async fn for_stock_image(runsc: &Runsc, request: &Request) -> Result<Option<Self>> {
        let wanted = |spec: &Spec| {
            let digest = stock_image::saved_programs(&request.directory, spec.container_name())?;
            Some(move |directory: &Path| install_by_digest(directory, &digest))
        };
        Ok(Self::add(runsc, request, wanted).await?.map(|(additions, _)| additions))
    }

    /// `wanted` says, for the container's spec, how to install its programs, if it had any.
    async fn add<I: FnOnce(&Path) -> Result<()>>(
        runsc: &Runsc,
        request: &Request,
        wanted: impl FnOnce(&Spec) -> Option<I>,
    ) -> Result<Option<(Self, Spec)>> {
        // runsc also restores into a container that `create` has made, and then ignores --bundle.
        let existing = runsc.state(&request.id).await.ok();
        let source =
            existing.as_ref().map_or_else(|| bundle::user_bundle(&request.flags), |state| Ok(state.bundle.clone()))?;
        let spec = Spec::read(&source)?;
        let Some(install) = wanted(&spec) else { return Ok(None) };
        let bundle = match existing {
            None => Bundle::create(runsc, spec.clone(), &source, install)?,
            Some(state) if state.status != "created" => {
                bail!("the container {:?} exists and is {}; delete it or choose another id", state.id, state.status)
            }
            Some(state) => {
                let remedy = format!(
                    "delete it and let `restore` create it, or create it with the annotation {CHOICE_ANNOTATION}=on"
                );
                let lacking = || {
                    Incompatible(format!(
                        "the image was saved with GPU hooks that the container {:?} lacks; {remedy}",
                        state.id
                    ))
                };
                let bundle = Bundle::of(&state)?.ok_or_else(lacking)?;
                install(&bundle.programs())?;
                bundle
            }
        };
        Ok(Some((Self { bundle }, spec)))
    }
}

fn install_by_digest(directory: &Path, digest: &str) -> Result<()> {
    let archive = bundle::archived_programs(digest)?;
    if archive.is_dir() { programs::copy(&archive, directory) } else { programs::install_current(directory) }?;
    if programs::digest(directory)? != digest {
        bail!(Incompatible(format!(
            "the image was saved with the GPU hooks of another runsnap build; copy {} from the host that saved it",
            archive.display()
        )));
    }
    Ok(())
}
