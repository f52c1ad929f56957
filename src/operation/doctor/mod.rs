//! Checking a host, and saying what to do about each thing that is amiss. It changes nothing.

mod host;
mod pods;
mod storage;

use std::path::Path;

use serde::Serialize;

use crate::context::Context;
use crate::runsc::Runsc;
use crate::runsc::installation::{Hook, Installation};

const SIDECARS: [&str; 3] = ["gvisor_sentry", "gvisor-sentry-prewarmer", "gvisor-proc-umounter"];

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// runsnap works, but slower or with less protection.
    Warning,
    Problem,
}

#[derive(Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub level: Level,
    pub finding: String,
    pub remedy: Option<String>,
}

impl Finding {
    fn ok(check: &'static str, finding: impl Into<String>) -> Self {
        Self { check, level: Level::Ok, finding: finding.into(), remedy: None }
    }

    fn warning(check: &'static str, finding: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { level: Level::Warning, remedy: Some(remedy.into()), ..Self::ok(check, finding) }
    }

    fn problem(check: &'static str, finding: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { level: Level::Problem, ..Self::warning(check, finding, remedy) }
    }

    /// Our errors end in their remedy.
    fn from_error(check: &'static str, error: &anyhow::Error) -> Self {
        let text = format!("{error:#}");
        let (finding, remedy) =
            text.rsplit_once("; ").unwrap_or((&text, "correct that, and run `runsnap doctor` again"));
        Self::problem(check, finding, remedy)
    }
}

pub async fn examine(context: &Context, directory: Option<&Path>) -> Vec<Finding> {
    let config = context.settings().config_file().map_or("no file".into(), |path| path.display().to_string());
    let (mut findings, mut supported_drivers) = (vec![Finding::ok("config", config)], None);
    match Runsc::find(context) {
        Ok(runsc) => {
            findings.extend(examine_runsc(&runsc).await);
            supported_drivers = runsc.ask(&["nvproxy", "list-supported-drivers"]).await.ok();
        }
        Err(error) => findings.push(Finding::from_error("runsc", &error)),
    }
    findings.extend(host::kernel(Path::new("/")));
    findings.extend(host::gpus(Path::new("/"), supported_drivers.as_deref()));
    findings.extend(storage::examine(context, directory));
    findings.extend(pods::examine(context));
    findings
}

async fn examine_runsc(runsc: &Runsc) -> Vec<Finding> {
    let (version, installation) =
        match runsc.version().await.and_then(|version| Ok((version, Installation::of(runsc)?))) {
            Ok(found) => found,
            Err(error) => return vec![Finding::from_error("runsc", &error)],
        };
    let directory = installation.directory.display();
    let is_missing =
        |name: &&str| nix::unistd::access(&installation.directory.join(name), nix::unistd::AccessFlags::X_OK).is_err();
    let missing: Vec<_> = SIDECARS.into_iter().filter(is_missing).collect();
    let sidecars = if missing.is_empty() {
        Finding::ok("sidecars", directory.to_string())
    } else {
        let finding = format!("{directory} lacks {}", missing.join(" and "));
        Finding::warning(
            "sidecars",
            finding,
            "install the whole gVisor release; current ones start no sandbox without them",
        )
    };
    let hook = match installation.hook() {
        Hook::Absent => {
            Finding::ok("hook", "not installed; only plain runsc needs it, and `runsnap setup` installs it")
        }
        Hook::Current => Finding::ok("hook", "installed"),
        Hook::Outdated => {
            Finding::warning("hook", "it is a copy of another build of runsnap", "run `runsnap setup` again")
        }
        Hook::Replaced => {
            Finding::problem("hook", "it has been replaced, as an upgrade of gVisor does", "run `runsnap setup` again")
        }
    };
    vec![Finding::ok("runsc", format!("{version} at {}", runsc.path().display())), sidecars, hook]
}
