//! Whether containerd and gVisor's shim hand a kubelet's pods to runsnap.

use std::path::Path;
use std::process::{Command, Stdio};

use toml::{Table, Value};

use super::Finding;
use crate::context::Context;
use crate::operation::pod;

const CHECK: &str = "pods";
const INSTALL: &str = "install runsnap as docs/pods.md says";

/// Nothing on a host without a kubelet.
pub fn examine(context: &Context) -> Vec<Finding> {
    if !pod::kubelet_directory(context).join("pods").exists() {
        return Vec::new();
    }
    // It resolves imports and older layouts.
    let dump = Command::new("containerd").args(["config", "dump"]).stdin(Stdio::null()).output();
    let dump = dump.ok().filter(|dump| dump.status.success());
    let Some(config) = dump.and_then(|dump| toml::from_slice::<Table>(&dump.stdout).ok()) else {
        return vec![Finding::warning(CHECK, "`containerd config dump` has failed", "run it to see why")];
    };
    let plugins = config.get("plugins").and_then(Value::as_table).into_iter().flat_map(Table::values);
    let runtimes = plugins.filter_map(|plugin| plugin.get("containerd")?.get("runtimes")?.as_table()).flatten();
    let mut findings: Vec<_> = runtimes.filter_map(|(name, runtime)| examine_runtime(name, runtime)).collect();
    if findings.is_empty() {
        findings.push(Finding::warning(CHECK, "no runtime of containerd's has runsnap as its binary_name", INSTALL));
    }
    findings.extend(pod::check_settings(context).err().map(|error| Finding::from_error(CHECK, &error)));
    findings
}

/// None for a runtime that is not ours.
fn examine_runtime(name: &str, runtime: &Value) -> Option<Finding> {
    let text = |key| runtime.get(key).and_then(Value::as_str).filter(|text| !text.is_empty());
    text("runtime_type").filter(|kind| kind.contains("runsc"))?;
    let path = runtime.get("options")?.get("ConfigPath")?.as_str()?;
    let problem =
        |what: &str, remedy: &str| Some(Finding::problem(CHECK, format!("the runtime {name} {what}"), remedy));
    let Some(shim) = std::fs::read(path).ok().and_then(|bytes| toml::from_slice::<Table>(&bytes).ok()) else {
        return problem(&format!("has {path}, which is missing or not TOML"), "correct that file");
    };
    let binary = shim.get("binary_name")?.as_str().filter(|binary| binary.ends_with("runsnap"))?;
    let is_missing = |program: &&str| program.starts_with('/') && !Path::new(program).is_file();
    if let Some(program) = [binary].into_iter().chain(text("runtime_path")).find(is_missing) {
        return problem(&format!("needs {program}, which is missing"), INSTALL);
    }
    let patterns = runtime.get("pod_annotations").and_then(Value::as_array).into_iter().flatten();
    let mut prefixes = patterns.filter_map(|pattern| pattern.as_str()?.strip_suffix('*'));
    if !prefixes.any(|prefix| "dev.runsnap.".starts_with(prefix)) {
        return problem("does not get a pod's annotations", "add dev.runsnap.* to its pod_annotations");
    }
    let validation = shim.get("runsc_config").and_then(|flags| flags.get("restore-spec-validation")?.as_str());
    Some(if validation.is_some_and(|mode| mode != "enforce") {
        Finding::warning(CHECK, format!("{path} turns spec validation off"), "remove restore-spec-validation there")
    } else {
        Finding::ok(CHECK, format!("the runtime {name} runs {binary}"))
    })
}
