//! The checkpoints that a snapshot cannot express, which runsc writes itself.

use anyhow::{Result, ensure};

use super::preflight::{check_status, with_cuda_tool};
use super::settle::state_after_restore;
use super::{CUDA_FLAGS, Request};
use crate::error::ErrorKind;
use crate::gofer::Kind;
use crate::gpu::bundle::Bundle;
use crate::operation::journal::Journal;
use crate::operation::{recovery, suspend};
use crate::runsc::flags::Flags;
use crate::runsc::spec::Spec;
use crate::runsc::{Runsc, gofer_options, stock_image};
use crate::store::MANIFEST_FILE;

pub fn reason(Request { flags, directory, .. }: &Request) -> Option<&'static str> {
    if flags.value("compression").is_some_and(|level| level == "flate-best-speed") {
        Some("--compression=flate-best-speed")
    } else if flags.value("fs-checkpoint-paths").is_some_and(|paths| !paths.is_empty()) {
        Some("--fs-checkpoint-paths")
    } else if flags.values("path").any(|path| path.as_encoded_bytes().contains(&b'=')) {
        Some("a prefix in --path")
    } else {
        gofer_options::is_for_stock_gofer(directory).then_some("gcs_opts.json in the image directory")
    }
}

/// The container's whole id, the flags for runsc, and the lock that keeps a suspend away meanwhile.
pub async fn prepare(runsc: &Runsc, request: &Request) -> Result<(String, Flags, Journal)> {
    let Request { directory, leave_running, .. } = request;
    let is_taken = directory.join(MANIFEST_FILE).exists() || stock_image::exists(directory);
    ensure!(
        !is_taken,
        ErrorKind::Exists
            .error(format!("{} already holds a snapshot; choose another directory or remove it", directory.display()))
    );
    let state = state_after_restore(runsc, &request.id).await?;
    check_status(&state)?;
    let (journal, mut flags) = (Journal::lock(runsc, &state)?, request.flags.clone());
    recovery::recover_interrupted(runsc, &journal).await?;
    Bundle::release_dead_buffers(runsc, &state).await;
    if request.kind == Kind::Sandbox {
        let spec = Spec::of_running(&state.bundle);
        let bundle = Bundle::of(&state)?;
        suspend::refuse_stock_save(&runsc.context, state.pid)?;
        if let Some(bundle) = &bundle {
            suspend::settled_record(bundle, &state.id)?;
            ensure!(
                !bundle.exchange().holds_buffers() && !bundle.exchange().has_pieces_away(),
                "the GPU memory of {:?} is still with an earlier checkpoint; resume the container first",
                state.id
            );
        }
        flags = with_cuda_tool(runsc, &state, &spec, bundle.as_ref(), &flags)?;
        bundle
            .iter()
            .try_for_each(|bundle| bundle.set_sequential(flags.is_set(CUDA_FLAGS[1]) || spec.toggles_in_turn()))?;
    }
    Ok((state.id, flags.with("image-path", directory).with("leave-running", leave_running.to_string()), journal))
}
