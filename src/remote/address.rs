//! URLs of snapshots.

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use crate::sys::paths::is_url;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Provider {
    Amazon,
    Google,
    Azure,
}

const SCHEMES: [(&str, Provider); 3] = [("s3", Provider::Amazon), ("gs", Provider::Google), ("az", Provider::Azure)];

#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    pub provider: Provider,
    pub bucket: String,
    pub prefix: object_store::path::Path,
}

impl Address {
    /// None for a local path.
    pub fn parse(location: &Path) -> Result<Option<Self>> {
        let url = location.to_str().filter(|_| is_url(location));
        let Some((scheme, rest)) = url.and_then(|url| url.split_once("://")) else { return Ok(None) };
        let Some((_, provider)) = SCHEMES.into_iter().find(|(known, _)| known.eq_ignore_ascii_case(scheme)) else {
            bail!(
                "the scheme {scheme}:// is unknown; use s3://, gs:// or az://, and give an endpoint in the provider's variables"
            )
        };
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        // The URL is not repeated, as it may hold a secret.
        let is_plain = !bucket.is_empty() && bucket.bytes().all(|c| c.is_ascii_alphanumeric() || b".-_".contains(&c));
        ensure!(
            is_plain && !prefix.contains('?'),
            "the URL is not of the form {scheme}://bucket/path; credentials go in the provider's variables"
        );
        let prefix =
            object_store::path::Path::parse(prefix).context("the URL's path is malformed; remove any //, . or ..")?;
        Ok(Some(Self { provider, bucket: bucket.into(), prefix }))
    }

    /// The URL of the bucket alone.
    pub fn root(&self) -> String {
        Self { prefix: Default::default(), ..self.clone() }.to_string()
    }

    pub fn require(location: &Path) -> Result<Self> {
        Self::parse(location)?
            .with_context(|| format!("{} is not a URL; use one such as s3://bucket/path", location.display()))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let scheme =
            SCHEMES.into_iter().find(|(_, provider)| *provider == self.provider).map_or("", |(scheme, _)| scheme);
        write!(out, "{scheme}://{}/{}", self.bucket, self.prefix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_are_told_from_paths_and_secrets_are_not_echoed() {
        let parse =
            |text: &str| Address::parse(text.as_ref()).map(|address| address.map(|address| address.to_string()));
        assert_eq!(parse("S3://b/models/a b/").unwrap().unwrap(), "s3://b/models/a b");
        assert_eq!([parse("./s3://b").unwrap(), parse("snapshot").unwrap()], [None, None]);
        for url in ["s3://key:hidden@b/x", "az://b/x?sig=hidden", "s3:///x", "gs://b/../x", "https://hidden/x"] {
            assert!(!format!("{:#}", parse(url).unwrap_err()).contains("hidden"));
        }
    }
}
