//! The labels that a user gives a snapshot, and choosing snapshots by them.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

pub type Labels = BTreeMap<String, String>;

const MAX_LABELS: usize = 64;
const MAX_KEY: usize = 128;
const MAX_VALUE: usize = 4096;

pub fn check(labels: &Labels) -> Result<()> {
    ensure!(labels.len() <= MAX_LABELS, "there are more than {MAX_LABELS} labels; give fewer");
    for (key, value) in labels {
        check_key(key)?;
        ensure!(
            value.len() <= MAX_VALUE && !value.contains(char::is_control),
            "the label {key} has a control character or more than {MAX_VALUE} bytes; give it a shorter, plain value"
        );
    }
    Ok(())
}

fn check_key(key: &str) -> Result<()> {
    ensure!(
        (1..=MAX_KEY).contains(&key.len()) && key.chars().all(|c| c.is_alphanumeric() || "._-/".contains(c)),
        "{key:?} cannot be a label's key; use up to {MAX_KEY} letters, digits, and the signs . _ - /"
    );
    Ok(())
}

/// `KEY=VALUE`, or `KEY` for any value.
pub struct Selector<'a>(&'a str, Option<&'a str>);

impl<'a> Selector<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        let (key, value) = text.split_once('=').map_or((text, None), |(key, value)| (key, Some(value.trim())));
        check_key(key.trim()).map(|()| Self(key.trim(), value))
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        labels.get(self.0).is_some_and(|found| self.1.is_none_or(|value| value == found))
    }
}
