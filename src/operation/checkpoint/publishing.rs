//! Making the snapshot durable, with the facts that its restores need.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::{Context, Error, Result};

use super::Checkpoint;
use super::preflight::Container;
use crate::error::WorkloadStuck;
use crate::gpu;
use crate::gpu::bundle::Bundle;
use crate::operation::dependencies::Dependencies;
use crate::operation::facts::Facts;
use crate::runsc::sandbox_settings::SandboxSettings;

impl Checkpoint<'_> {
    pub(super) fn start_publishing(&mut self) -> Result<()> {
        self.runsc.context.begin_phase("publish", 0);
        let (writer, mut facts, files) = (self.writer.clone(), self.facts(), std::mem::take(&mut self.findings.files));
        let must_restore = self.must_restore();
        self.publishing = Some(tokio::task::spawn_blocking(move || {
            facts.dependencies.files = files.finish(writer.context(), must_restore)?;
            Ok((writer.publish(facts.for_store()?)?, Instant::now()))
        }));
        Ok(())
    }

    pub(super) async fn await_publishing(&mut self) -> Result<()> {
        let (totals, ended) = self.publishing.take().context("publishing has not begun")?.await??;
        (self.totals, self.times.published) = (Some(totals), Some(ended));
        Ok(())
    }

    /// For a step that has failed. A whole snapshot outlives a failure to resume or to end the container.
    pub(super) async fn say_whether_published(&mut self, error: Error) -> Error {
        if self.publishing.is_some()
            && let Err(unpublished) = self.await_publishing().await
        {
            return unpublished.context(WorkloadStuck(format!("{error:#}; and there is no snapshot")));
        }
        let snapshot = self.writer.location().display();
        match self.totals {
            Some(_) => WorkloadStuck(format!("the snapshot in {snapshot} is whole, but {error:#}")).into(),
            None => error,
        }
    }

    fn facts(&self) -> Facts {
        let Container { state, spec, bundle, runsc_version, sandbox_flags, .. } = &self.container;
        let gpus = gpu::topology::of(spec);
        Facts {
            kind: self.request.kind,
            labels: self.request.labels.clone(),
            runsc_version: runsc_version.clone(),
            container_id: state.id.clone(),
            container_name: spec.container_name().map(String::from),
            in_pod: spec.is_in_pod(),
            gpu_hooks: bundle.is_some(),
            driver_version: gpus.first().and_then(|_| gpu::driver::version(Path::new("/"))),
            gpus,
            gpu_buffers: self.overlap.gpu_buffers(),
            gpu_hand_over: self.overlap.hand_over(),
            gpu_suspended: self.container.suspended_copy.is_some(),
            gpu_pinned_bytes: self.overlap.pinned_bytes(),
            cuda_sequential: bundle.as_ref().is_some_and(Bundle::is_sequential),
            gpu_fallbacks: self.gpu_fallbacks(),
            contested_network: self.connections.contested.clone(),
            memory_bytes: self.memory_bytes.load(Relaxed),
            dependencies: Dependencies {
                host_digest: self.runsc.host_digest(),
                spec_digest: Some(crate::runsc::spec_difference::digest(spec)),
                sandbox_settings: sandbox_flags.as_ref().map(|flags| SandboxSettings::new(spec, flags)),
                limits: self.findings.limits,
                pod: self.pod.clone(),
                ..Dependencies::default()
            },
            ..Facts::for_writer(&self.writer)
        }
    }
}
