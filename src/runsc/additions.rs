//! What we add to a container's spec: mounts with programs of ours, and an entry in `LD_PRELOAD`.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, ensure};
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::{AccessFlags, eaccess};
use runsc_hooks::control::{
    CLONES_LIBRARY_PATH, EXCHANGE_DIRECTORY, GROUP_TOGGLE, LIBRARY_PATH, NO_PRELOAD, PROGRAMS_DIRECTORY,
};
use serde_json::{Value, json};

use super::flags::Flags;
use super::spec::{OWN_CHECKPOINT_PATH, OWN_CHECKPOINT_TOOL, Spec, items, push};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Programs {
    /// The GPU hooks.
    Gpu,
    /// For any other container: the library that keeps its clones from sharing random numbers.
    Clones,
}

impl Programs {
    pub const ALL: [Self; 2] = [Self::Gpu, Self::Clones];

    /// Marks a spec that has them, with their digest.
    pub const fn annotation(self) -> &'static str {
        match self {
            Self::Gpu => "dev.runsnap.programs",
            Self::Clones => "dev.runsnap.clones-library",
        }
    }

    fn library(self) -> String {
        if self == Self::Gpu { LIBRARY_PATH } else { CLONES_LIBRARY_PATH }.to_string_lossy().into()
    }

    /// An entry of an environment with the library added, if it is `LD_PRELOAD`. The library goes
    /// last, so that the user's own keep their precedence.
    pub fn with_library(self, entry: &str) -> Option<String> {
        let (own, library) = (entry.strip_prefix("LD_PRELOAD=")?, self.library());
        Some(match own {
            _ if own.split([':', ' ']).any(|path| path == library) => entry.into(),
            // In this form the library takes itself out again, for the sake of scripts that test the variable.
            "" if self == Self::Clones => format!("{entry}: {library}"),
            _ if self == Self::Clones => format!("{entry} {library}"),
            "" => format!("{entry}{library}"),
            _ => format!("{entry}:{library}"),
        })
    }
}

/// The nearest that exists, at or above a path.
fn nearest(path: &Path) -> &Path {
    path.ancestors().find(|place| place.exists()).unwrap_or(path)
}

fn may_write(directory: &Path) -> bool {
    eaccess(directory, AccessFlags::W_OK).is_ok()
}

impl Spec {
    /// Those that it has, with their digest.
    pub fn programs(&self) -> Option<(Programs, &str)> {
        Programs::ALL.into_iter().find_map(|programs| Some((programs, self.annotation(programs.annotation())?)))
    }

    /// Those that a new container gets. `state` is the directory that they would be mounted from.
    pub fn wanted_programs(&self, globals: &Flags, bundle: &Path, state: &Path) -> Result<Option<Programs>> {
        if self.wants_gpu_hooks(globals)? {
            return Ok(Some(Programs::Gpu));
        }
        let (place, is_pause) = (Path::new(PROGRAMS_DIRECTORY), self.pod().is_some() && !self.is_in_pod());
        let is_wanted = self.0["process"].is_object() && !is_pause && !self.declines_library();
        let may_run = statvfs(nearest(state)).is_ok_and(|facts| !facts.flags().contains(FsFlags::ST_NOEXEC));
        // Otherwise the mount would fail the start, or leave a directory in the host's /dev.
        let has_place = self.mount_at(place).is_none()
            && self.binds(bundle).all(|(destination, _)| !place.starts_with(destination))
            && self.has_mount_point(bundle);
        Ok((is_wanted && has_place && may_run && may_write(nearest(state))).then_some(Programs::Clones))
    }

    /// Whether its image has the directory for our mount, or runsc can make that.
    pub fn has_mount_point(&self, bundle: &Path) -> bool {
        let point = self.root_in(bundle).join(PROGRAMS_DIRECTORY.trim_start_matches('/'));
        let is_roots = |facts: Metadata| self.mapped_root().is_none_or(|root| root == facts.uid());
        let above = nearest(&point);
        above == point || (may_write(above) && above != Path::new("/dev") && above.metadata().is_ok_and(is_roots))
    }

    fn declines_library(&self) -> bool {
        items(&self.0["process"]["env"]).any(|entry| entry == NO_PRELOAD)
    }

    /// A restore needs the same destinations and options, so these must never change. Only a GPU needs `exchange`.
    pub fn add(&mut self, programs: Programs, directory: &Path, exchange: &Path, digest: &str) -> Result<()> {
        let is_object = |part: &Value| part.is_object() || part.is_null();
        let well_formed =
            self.0.is_object() && ["process", "hooks", "annotations"].iter().all(|part| is_object(&self.0[part]));
        ensure!(well_formed, "the bundle's config.json is not an OCI spec");
        let mount = |destination, source: &Path, options| json!({"destination": destination, "type": "bind", "source": source.to_string_lossy(), "options": options});
        push(
            &mut self.0["mounts"],
            mount(PROGRAMS_DIRECTORY, directory, ["bind", "ro", "nosuid", "nodev"].as_slice()),
        )?;
        self.0["annotations"][programs.annotation()] = digest.into();
        if programs == Programs::Clones {
            return Ok(());
        }
        if self.annotation(OWN_CHECKPOINT_PATH).is_some() && self.annotation(OWN_CHECKPOINT_TOOL).is_none() {
            self.0["annotations"][OWN_CHECKPOINT_TOOL] = format!("{PROGRAMS_DIRECTORY}/{GROUP_TOGGLE}").into();
        }
        push(&mut self.0["mounts"], mount(EXCHANGE_DIRECTORY, exchange, &["bind", "rw", "nosuid", "nodev", "noexec"]))
    }

    /// Only after `add`, which checks the spec's shape.
    pub fn add_poststop_hook(&mut self, hook: Value) -> Result<()> {
        push(&mut self.0["hooks"]["poststop"], hook)
    }

    pub fn preload(&mut self, programs: Programs) -> Result<()> {
        let is_declined = self.declines_library();
        let Some(process) = self.0.get_mut("process").and_then(Value::as_object_mut).filter(|_| !is_declined) else {
            return Ok(());
        };
        let environment = process.entry("env").or_insert(Value::Null);
        let extend = |entry: &Value| programs.with_library(entry.as_str()?);
        if items(environment).all(|entry| extend(entry).is_none()) {
            push(environment, "LD_PRELOAD=".into())?;
        }
        for entry in environment.as_array_mut().into_iter().flatten() {
            if let Some(extended) = extend(entry) {
                *entry = extended.into();
            }
        }
        Ok(())
    }

    /// Takes out the mount that an export's additions have.
    pub fn remove_programs(&mut self) {
        if let Some(Value::Array(mounts)) = self.0.get_mut("mounts") {
            mounts.retain(|mount| mount["destination"] != PROGRAMS_DIRECTORY);
        }
    }

    /// Undoes `preload`.
    pub fn unload(&mut self, programs: Programs) {
        let Some(Value::Array(environment)) = self.0.pointer_mut("/process/env") else { return };
        environment.retain_mut(|entry| {
            let Some(rest) = entry.as_str().and_then(|entry| entry.strip_suffix(&programs.library())) else {
                return true;
            };
            rest.strip_suffix(' ')
                .filter(|own| *own != "LD_PRELOAD=:")
                .map(String::from)
                .map(|own| *entry = own.into())
                .is_some()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn additions_keep_what_the_user_wrote() {
        let mut spec = Spec(json!({
            "future": {"field": 1},
            "root": {"path": "rootfs"},
            "mounts": [{"destination": "/a", "source": "data"}, {"destination": "/b", "source": "/srv"}, {"destination": "/c"}],
            "process": {"env": ["LD_PRELOAD=/lib/mine.so"]},
        }));
        spec.detach_from(Path::new("/bundle"));
        spec.add(Programs::Gpu, Path::new("/p"), Path::new("/x"), "digest").unwrap();
        spec.preload(Programs::Gpu).unwrap();
        let sources: Vec<_> = items(&spec.0["mounts"]).map(|mount| mount["source"].as_str()).collect();
        assert_eq!(sources, [Some("/bundle/data"), Some("/srv"), None, Some("/p"), Some("/x")]);
        assert_eq!(spec.0["root"]["path"], "/bundle/rootfs");
        assert_eq!(spec.0["future"]["field"], 1);
        assert_eq!(spec.0["process"]["env"], json!(["LD_PRELOAD=/lib/mine.so:/dev/.runsnap/librunsnap-preload.so"]));
    }

    #[test]
    fn a_misshapen_spec_is_an_error() {
        for spec in [json!(1), json!({"hooks": []}), json!({"mounts": {}}), json!({"process": {"env": "x"}})] {
            let mut spec = Spec(spec);
            let added = spec.add(Programs::Gpu, Path::new("/p"), Path::new("/x"), "digest");
            assert!(added.and_then(|()| spec.preload(Programs::Gpu)).is_err());
        }
    }
}
