//! Command lines as Go's `flag` package reads them: one dash or two, `=` or a space.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use crate::context::settings::parse_boolean;

/// runsc's global flags that take no separate value. Knowing them is how the verb is found.
const GLOBAL_BOOLEANS: &str = "\
    EXPERIMENTAL-xdp-need-wakeup TESTONLY-afs-syscall-panic TESTONLY-autosave-resume TESTONLY-nftables \
    TESTONLY-unsafe-nonroot allow-connected-on-save allow-flag-override allow-live-tcp-migration \
    allow-packet-socket-write allow-rootfs-tar-annotation allow-suid alsologtostderr app-huge-pages \
    cpu-num-from-quota debug debug-to-user-log directfs enable-core-tags gso gvisor-gro gvisor-marker-file h help \
    ignore-cgroups iouring kvm-use-cpu-nums log-packets net-disconnect-ok net-raw nvproxy \
    nvproxy-allow-unsupported-driver nvproxy-docker oci-seccomp overlay pause-external-networking profile rdmaproxy \
    reproduce-nat reproduce-nftables rootless rx-checksum-offload software-gso strace strace-event systemd-cgroup \
    systrap-disable-fast-path systrap-disable-syscall-patching tpuproxy tx-checksum-offload version \
    buffer-pooling cgroupfs fsgofer-host-uds fuse lisafs mount-cgroup-v2 save-restore-netstack vfs2";

/// The same for the verbs that we stand in front of, and then those that engines pass for CRIU.
const VERB_BOOLEANS: &str = "\
    background cuda-checkpoint-sequential detach direct exclude-committed-zero-pages fs-restore-direct h help \
    leave-running no-root-container no-subreaper \
    ext-unix-sk file-locks shell-job tcp-established";

#[derive(Clone, Debug, PartialEq)]
pub struct Flag {
    pub name: String,
    pub value: Option<OsString>,
}

impl Flag {
    fn parse(word: &OsStr) -> Option<Self> {
        let body = word.as_bytes().strip_prefix(b"-")?;
        let body = Some(body.strip_prefix(b"-").unwrap_or(body)).filter(|body| !body.is_empty())?;
        let mut parts = body.splitn(2, |byte| *byte == b'=');
        let name = String::from_utf8_lossy(parts.next()?).into();
        Some(Self { name, value: parts.next().map(|value| OsStr::from_bytes(value).into()) })
    }

    /// The flag as one word, which both runsc and clap read.
    pub fn word(&self) -> OsString {
        let mut word = OsString::from(format!("--{}", self.name));
        if let Some(value) = &self.value {
            word.extend([OsStr::new("="), value]);
        }
        word
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Flags(pub Vec<Flag>);

impl Flags {
    /// Takes the leading flags, and returns the words after them.
    fn parse<'a>(mut words: &'a [OsString], is_boolean: &dyn Fn(&str) -> bool) -> (Self, &'a [OsString]) {
        let mut flags = Vec::new();
        while let [word, rest @ ..] = words
            && let Some(mut flag) = Flag::parse(word)
        {
            words = rest;
            if let [value, rest @ ..] = words
                && flag.value.is_none()
                && !is_boolean(&flag.name)
            {
                (flag.value, words) = (Some(value.clone()), rest);
            }
            flags.push(flag);
        }
        (Self(flags), words)
    }

    /// The global flags, and the verb with its words.
    pub fn parse_global(words: &[OsString]) -> (Self, &[OsString]) {
        let (flags, rest) = Self::parse(words, &|name| GLOBAL_BOOLEANS.split(' ').any(|known| known == name));
        (flags, rest.strip_prefix(&["--".into()]).unwrap_or(rest))
    }

    /// The global flags, the verb and its words that a running process has.
    pub fn of_process(pid: i32) -> Option<(Self, OsString, Vec<OsString>)> {
        let line = std::fs::read(format!("/proc/{pid}/cmdline")).ok()?;
        let words = line.strip_suffix(&[0])?.split(|byte| *byte == 0).skip(1);
        let words: Vec<OsString> = words.map(|word| OsStr::from_bytes(word).into()).collect();
        let (globals, rest) = Self::parse_global(&words);
        rest.split_first().map(|(verb, words)| (globals, verb.clone(), words.to_vec()))
    }

    /// The flags of `exec`, and the container with its command.
    pub fn parse_exec(words: &[OsString]) -> (Self, &[OsString]) {
        Self::parse(words, &|name| ["detach", "new-pidns", "h", "help"].contains(&name))
    }

    /// A verb's flags and its arguments, in any order.
    pub fn parse_verb(mut words: &[OsString], is_our_boolean: impl Fn(&str) -> bool) -> (Self, Vec<OsString>) {
        let is_boolean = |name: &str| is_our_boolean(name) || VERB_BOOLEANS.split(' ').any(|known| known == name);
        let (mut all, mut arguments) = (Self::default(), Vec::new());
        loop {
            let (flags, rest) = Self::parse(words, &is_boolean);
            all.0.extend(flags.0);
            match rest {
                [] => break,
                [end, rest @ ..] if end == "--" => break arguments.extend_from_slice(rest),
                [argument, rest @ ..] => {
                    arguments.push(argument.clone());
                    words = rest;
                }
            }
        }
        (all, arguments)
    }

    fn last(&self, name: &str) -> Option<&Flag> {
        self.0.iter().rfind(|flag| flag.name == name)
    }

    pub fn has(&self, name: &str) -> bool {
        self.last(name).is_some()
    }

    pub fn value(&self, name: &str) -> Option<&OsStr> {
        self.last(name)?.value.as_deref()
    }

    /// Of a flag that can be repeated.
    pub fn values(&self, name: &str) -> impl Iterator<Item = &OsStr> {
        self.0.iter().filter(move |flag| flag.name == name).filter_map(|flag| flag.value.as_deref())
    }

    pub fn is_set(&self, name: &str) -> bool {
        let is_true = |value: &OsString| parse_boolean(&value.to_string_lossy()) == Ok(true);
        self.last(name).is_some_and(|flag| flag.value.as_ref().is_none_or(is_true))
    }

    pub fn without(&self, names: &[&str]) -> Self {
        Self(self.0.iter().filter(|flag| !names.contains(&flag.name.as_str())).cloned().collect())
    }

    /// Sets a flag, replacing any earlier value.
    pub fn with(&self, name: &str, value: impl AsRef<OsStr>) -> Self {
        let mut flags = self.without(&[name]);
        flags.0.push(Flag { name: name.into(), value: Some(value.as_ref().into()) });
        flags
    }

    /// Sets a flag unless the user has.
    pub fn with_default(&self, name: &str, value: &str) -> Self {
        if self.has(name) { self.clone() } else { self.with(name, value) }
    }

    pub fn words(&self) -> impl Iterator<Item = OsString> {
        self.0.iter().map(Flag::word)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<OsString> {
        line.split(' ').map(OsString::from).collect()
    }

    #[test]
    fn the_verb_is_found_behind_every_spelling() {
        for line in [
            "restore x",
            "--root checkpoint restore x",
            "-root=/a --debug -log /b restore x",
            "--debug=false --ignore-cgroups -- restore x",
            "--log --debug restore x",
        ] {
            assert_eq!(Flags::parse_global(&words(line)).1, words("restore x"), "{line}");
        }
    }

    #[test]
    fn flags_and_arguments_mix_and_the_last_value_wins() {
        let (flags, arguments) =
            Flags::parse_verb(&words("-bundle a id -detach --bundle=b=c -json -- -x"), |name| name == "json");
        assert_eq!(arguments, words("id -x"));
        assert_eq!(flags.value("bundle").unwrap(), "b=c");
        assert!(flags.is_set("detach") && flags.is_set("json") && !flags.with("detach", "F").is_set("detach"));
    }
}
