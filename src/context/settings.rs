//! Settings that come from the environment, or else from the config file. Flags beat both.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};

use super::config_file::{ConfigFile, KEYS, check_key};
use crate::Error;

const SYSTEM_FILE: &str = "/etc/runsnap/config.toml";
const FILE_BESIDE_PROGRAM: &str = "runsnap.toml";

/// Which runsc to use, and the other settings that the manual lists.
#[derive(Clone, Debug)]
pub struct Settings {
    program: PathBuf,
    /// By key. They include the `overrides`.
    variables: BTreeMap<&'static str, OsString>,
    /// The keys that were set by `with`, and are not in the environment.
    overrides: Vec<&'static str>,
    file: ConfigFile,
    runsc_flags: Option<Vec<OsString>>,
}

impl Settings {
    /// Reads the `RUNSNAP_` variables and the config file, as the command at the path `program` would.
    ///
    /// runsc starts that program as its helper, so it must be the `runsnap` of this library's version.
    pub fn load(program: impl AsRef<Path>) -> Result<Self, Error> {
        let (program, shown) = (program.as_ref().canonicalize().unwrap_or_default(), program.as_ref().display());
        let check = || {
            ensure!(program.is_file(), "there is no program {shown}; give the path of `runsnap`");
            Self::load_beside(program)
        };
        Ok(check()?)
    }

    /// For the `runsnap` program itself.
    pub(crate) fn of_this_program() -> Result<Self> {
        Self::load_beside(std::env::current_exe().unwrap_or_default())
    }

    fn load_beside(program: PathBuf) -> Result<Self> {
        let variable = |key| std::env::var_os(variable_name(key)).filter(|value| !value.is_empty());
        let variables = KEYS.into_iter().filter_map(|key| Some((key, variable(key)?))).collect();
        let places = [program.with_file_name(FILE_BESIDE_PROGRAM), SYSTEM_FILE.into()];
        let read = |path: PathBuf| {
            let parse = || ConfigFile::parse(&std::fs::read(&path)?, std::path::absolute(&path)?);
            parse().with_context(|| format!("cannot use the config file {}", path.display()))
        };
        let path = variable("config").map(PathBuf::from).or_else(|| places.into_iter().find(|path| path.exists()));
        Ok(Self { program, variables, file: path.map(read).transpose()?.unwrap_or_default(), ..Self::empty() })
    }

    pub(crate) fn empty() -> Self {
        Self {
            program: PathBuf::new(),
            variables: BTreeMap::new(),
            overrides: Vec::new(),
            file: ConfigFile::default(),
            runsc_flags: None,
        }
    }

    /// Sets a key of the config file, such as `runsc` or `state_dir`, as its variable would.
    pub fn with(mut self, key: &str, value: impl AsRef<OsStr>) -> Result<Self, Error> {
        let key = check_key(key)?;
        self.variables.insert(key, value.as_ref().into());
        self.variables.retain(|_, value| !value.is_empty());
        self.overrides.push(key);
        Ok(self)
    }

    /// Sets runsc's global flags, such as `--root=/run/sandboxes`, in place of the setting `runsc_flags`.
    pub fn with_runsc_flags(self, words: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self { runsc_flags: Some(words.into_iter().map(Into::into).collect()), ..self }
    }

    /// The `runsnap` that runsc is to start as its gofer and its hook.
    pub(crate) fn program(&self) -> &Path {
        &self.program
    }

    /// The variables that make that program's settings the same as these.
    pub(crate) fn environment(&self) -> impl Iterator<Item = (String, OsString)> {
        self.overrides.iter().map(|key| (variable_name(key), self.variables.get(key).cloned().unwrap_or_default()))
    }

    pub(crate) fn config_file(&self) -> Option<&Path> {
        Some(self.file.path.as_path()).filter(|path| !path.as_os_str().is_empty())
    }

    /// Where a key's value comes from, for messages.
    pub(crate) fn origin(&self, key: &str) -> String {
        if self.overrides.contains(&key) {
            format!("the setting {key}")
        } else if self.file.values.contains_key(key) && !self.variables.contains_key(key) {
            format!("{key} in {}", self.file.path.display())
        } else {
            variable_name(key)
        }
    }

    pub(crate) fn value<T, E: Display>(
        &self,
        key: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>> {
        let text = self.variables.get(key).map(|text| text.to_string_lossy().into_owned());
        let text = text.or_else(|| self.file.values.get(key)?.first().cloned());
        let parse =
            |text: String| parse(text.trim()).map_err(|remedy| anyhow!("{} is {text:?}; {remedy}", self.origin(key)));
        text.map(parse).transpose()
    }

    /// In the file, a path with a slash is relative to the file.
    pub(crate) fn path(&self, key: &str) -> Option<PathBuf> {
        self.variables.get(key).map(PathBuf::from).or_else(|| {
            let path = self.file.values.get(key)?.first().filter(|path| !path.is_empty())?;
            let is_program_name = key == "runsc" && !path.contains('/');
            Some(if is_program_name { path.into() } else { self.file.path.parent()?.join(path) })
        })
    }

    pub(crate) fn runsc_flags(&self) -> Vec<OsString> {
        let split = |text: &OsString| text.to_string_lossy().split_whitespace().map(OsString::from).collect();
        let in_file = || self.file.values.get("runsc_flags").into_iter().flatten().map(OsString::from).collect();
        self.runsc_flags.clone().or_else(|| self.variables.get("runsc_flags").map(split)).unwrap_or_else(in_file)
    }

    pub(crate) fn state_directory(&self) -> std::io::Result<PathBuf> {
        // Not under /run, which is often mounted `noexec`.
        std::path::absolute(self.path("state_dir").unwrap_or("/var/lib/runsnap".into()))
    }
}

fn variable_name(key: &str) -> String {
    format!("RUNSNAP_{}", key.to_uppercase())
}

/// Go's spellings, as in runsc's flags.
pub fn parse_boolean(text: &str) -> Result<bool, &'static str> {
    match text {
        "1" | "t" | "T" | "true" | "TRUE" | "True" => Ok(true),
        "0" | "f" | "F" | "false" | "FALSE" | "False" => Ok(false),
        _ => Err("use true or false"),
    }
}
