//! `gcs_opts.json`: the file that makes runsc start a gofer, and tells that gofer what to do.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::store::Compression;

pub const FILE_NAME: &str = "gcs_opts.json";
const KEY: &str = "runsnap";
const MAX_LEN: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Options {
    /// A runsnap command is waiting in this directory.
    Ask,
    /// `runsnap prepare` has made this directory the place of a snapshot.
    Store(Preparation),
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Preparation {
    pub compression: Option<Compression>,
    pub parent: Option<PathBuf>,
}

impl Options {
    /// None for anything that is not meant for us, which is the stock gofer's to judge.
    pub fn read(file: impl Read) -> Result<Option<Self>> {
        let all: Option<Value> = serde_json::from_reader(std::io::BufReader::new(file.take(MAX_LEN))).ok();
        let ours = all.and_then(|mut all| all.get_mut(KEY).map(Value::take));
        ours.map(serde_json::from_value).transpose().context("gcs_opts.json is malformed; run `runsnap prepare` again")
    }

    pub fn write(&self, directory: &Path) -> Result<()> {
        let mut draft = tempfile::NamedTempFile::new_in(directory)?;
        serde_json::to_writer(&mut draft, &json!({KEY: self}))?;
        if matches!(self, Self::Store(_)) {
            draft.as_file().sync_all()?;
        }
        Ok(draft.persist(directory.join(FILE_NAME)).map(drop)?)
    }
}

fn owner_is_us(directory: &Path) -> Option<bool> {
    let path = Some(directory.join(FILE_NAME)).filter(|path| path.is_file())?;
    Some(!matches!(Options::read(std::fs::File::open(path).ok()?), Ok(None)))
}

/// Whether the directory is set up for runsc's own cloud storage.
pub fn is_for_stock_gofer(directory: &Path) -> bool {
    owner_is_us(directory) == Some(false)
}

pub fn is_prepared(directory: &Path) -> bool {
    owner_is_us(directory) == Some(true)
}
