//! Starting a container so that its snapshots restore rightly.

use std::path::Path;
use std::process::ExitStatus;

use anyhow::Result;

use super::restore::Gofers;
use crate::gpu::bundle::Bundle;
use crate::gpu::programs;
use crate::runsc::Runsc;
use crate::runsc::additions::Programs;
use crate::runsc::flags::Flags;
use crate::runsc::network::{KEEP_FLAG, wants_keep_flag};
use crate::runsc::record::Record;
use crate::runsc::sandbox_settings::{INODES_FLAG, VALIDATION_FLAG, inode_flag_of};
use crate::runsc::spec::Spec;
use crate::runsc::wrapper::Streams;

pub struct Plan<'a> {
    /// `create` or `run`.
    pub verb: &'a str,
    pub programs: Option<Programs>,
    /// For runsc, besides the user's.
    pub globals: Flags,
}

/// The global flags that we add to `start`, at which runsc sets up the sandbox's network and a later container's files.
pub fn flags_for_start(runsc: &Runsc, id: &str) -> Flags {
    let Some(record) = Record::find(runsc, id).and_then(|record| record.read()) else { return Flags::default() };
    let flags = record.sandbox.map(|sandbox| inode_flag_of(sandbox.pid, &runsc.globals)).unwrap_or_default();
    if wants_keep_flag(runsc, &Spec::of_running(&record.bundle_dir)) { flags.with(KEEP_FLAG, "true") } else { flags }
}

impl<'a> Plan<'a> {
    pub fn new(runsc: &Runsc, verb: &'a str, spec: &Spec, bundle: &Path) -> Result<Self> {
        let programs = spec.wanted_programs(&runsc.globals, bundle, &runsc.context.settings().state_directory()?)?;
        // With the host's, a restore on another host would give the workload's files new numbers behind its back.
        let mut globals = Flags::default().with(INODES_FLAG, "virtual");
        if runsc.globals.has(INODES_FLAG) || !runsc.knows(&globals) {
            globals = Flags::default();
        }
        if verb == "run" && spec.may_get_interfaces() && wants_keep_flag(runsc, spec) {
            globals = globals.with(KEEP_FLAG, "true");
        }
        // A restore into it may bring a container that never had our mount. Our own comparison then stands in for runsc's.
        let may_get_library = programs == Some(Programs::Clones) || spec.cri("container-type") == Some("sandbox");
        if verb == "create" && may_get_library && spec.flag(VALIDATION_FLAG, &runsc.globals).is_none() {
            globals = globals.with(VALIDATION_FLAG, "warning");
        }
        Ok(Self { verb, programs, globals })
    }

    /// `flags` are runsc's own, and name the bundle at `source`.
    pub async fn carry_out(
        &self,
        runsc: &Runsc,
        id: &str,
        (spec, source): (&Spec, &Path),
        flags: &Flags,
        streams: &Streams,
    ) -> Result<ExitStatus> {
        let runsc = &runsc.with_globals(&self.globals);
        let mut gofers = Gofers::new(runsc, streams, Some(spec))?;
        let flags = gofers.serve_files(flags)?;
        let add = |kind| {
            let mut spec = spec.clone();
            spec.preload(kind)?;
            Bundle::create(runsc, id, (spec, kind), None, source, |directory| {
                programs::install_current(kind, directory)
            })
        };
        let bundle = self.programs.map(add).transpose()?;
        let flags = bundle.iter().fold(flags, |flags, bundle| flags.with("bundle", &bundle.path));
        let outcome = gofers.run(self.verb, &flags, id).await;
        if let Some(bundle) = bundle.filter(|_| !outcome.as_ref().is_ok_and(|status| status.success())) {
            bundle.remove_unless_used(runsc, id).await;
        }
        gofers.finish(false).await.and(outcome)
    }
}
