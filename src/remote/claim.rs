//! The object by which a checkpoint says what it is writing, so that a prune spares that, or removes it after a death.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, Result};
use serde::{Deserialize, Serialize};

use super::bucket::{Bucket, Use};
use super::{Access, Address, inventory};
use crate::context::Context;
use crate::store::{INDEX_FILE, MANIFEST_FILE, PackName};

/// After this, its checkpoint is taken for dead. That gives up at half of it, so clocks need not agree well.
pub const LIFETIME: Duration = Duration::from_secs(24 * 3600);
const PREFIX: &str = "checkpoint-";
const SUFFIX: &str = ".claim";
/// Enough to name the most packs that an index can have.
pub(super) const MAX_LEN: u64 = 64 << 20;

/// Random for each checkpoint. It is in the name of its claim, and begins those of its packs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Token(u64);

impl Token {
    pub fn random() -> std::io::Result<Self> {
        Ok(Self(u64::from_ne_bytes(crate::sys::files::random()?)))
    }

    pub(super) fn of_claim(name: &str) -> Option<Self> {
        let token = Self(u64::from_str_radix(name.strip_prefix(PREFIX)?.strip_suffix(SUFFIX)?, 16).ok()?);
        (token.claim_name() == name).then_some(token)
    }

    pub(super) fn claim_name(self) -> String {
        format!("{PREFIX}{:016x}{SUFFIX}", self.0)
    }

    pub(super) fn pack_name(self, number: u64) -> PackName {
        PackName(u128::from(self.0) << 64 | u128::from(number))
    }

    pub(super) fn begins(self, file_name: &str) -> bool {
        PackName::is_file_name(file_name) && u64::from_str_radix(&file_name[..16], 16) == Ok(self.0)
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Claim {
    /// The shared packs of its parent, by their file names.
    pub inherited: Vec<String>,
}

impl Claim {
    pub async fn read(bucket: &Bucket, token: Token) -> Result<Option<Self>> {
        let name = token.claim_name();
        let claim = bucket.find(&name, MAX_LEN).await?.map(|bytes| serde_json::from_slice(&bytes));
        claim
            .transpose()
            .with_context(|| format!("cannot read {}/{name}; remove it if no checkpoint is running", bucket.address))
    }
}

/// Removes what that checkpoint has left at its URL. Shared packs stay for a prune, since others may be using them.
pub(super) async fn remove_remains(bucket: &Bucket, token: Token) -> Result<()> {
    let names = bucket.names().await?;
    if !names.contains_key(&token.claim_name()) {
        return Ok(());
    }
    let indexed = inventory::packs(bucket).await?.unwrap_or_default();
    let goes = !names.contains_key(MANIFEST_FILE) && indexed.keys().any(|name| token.begins(name));
    let is_due = |name: &&String| if indexed.contains_key(*name) { goes } else { token.begins(name) };
    bucket.remove(names.keys().filter(is_due)).await?;
    bucket.remove(goes.then_some(INDEX_FILE)).await?;
    bucket.remove([token.claim_name()]).await
}

/// For a checkpoint that is known to have died.
pub fn remove_unfinished(context: &Context, url: &Path, token: Token) -> Result<()> {
    let bucket = Bucket::connect(context, Address::require(url)?, &Access::from_environment(context)?, Use::Download)?;
    bucket.wait(remove_remains(&bucket, token))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_knows_its_own_names_and_no_others() {
        let token = Token(0xab);
        assert_eq!(Token::of_claim(&token.claim_name()), Some(token));
        assert_eq!(["checkpoint-ab.claim", "checkpoint-.claim", "index.bin"].map(Token::of_claim), [None; 3]);
        assert!(token.begins(&token.pack_name(7).file_name()));
        assert!(!token.begins(&Token(0xab0).pack_name(7).file_name()) && !token.begins("00000000000000ab.txt"));
    }
}
