//! What a failed request means, in words that say what to do.

use std::path::PathBuf;

use anyhow::anyhow;
use object_store::Error;

use super::Access;
use super::access::certificates;
use super::bucket::Bucket;
use crate::error::{Damage, ErrorKind};
use crate::store::MANIFEST_FILE;

impl Bucket {
    /// `name` is the object that the request was for.
    pub fn explain(&self, name: &str, error: Error) -> anyhow::Error {
        let (address, text) = (&self.address, error.to_string());
        let code = text.split_once("<Code>").and_then(|(_, rest)| rest.split_once('<')).map_or("", |(code, _)| code);
        let shown = self.access.redact(text.split('<').next().unwrap_or("").trim_end());
        let code = self.access.redact(&code.chars().take(60).collect::<String>());
        if let Err(cancelled) = self.context.check() {
            return cancelled;
        }
        let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
        let cause = self.access.redact(&causes.last().map(ToString::to_string).unwrap_or_default());
        // The library's text stops short of why a connection has failed.
        let shown =
            if status(&text).is_none() && !shown.contains(&cause) { format!("{shown}: {cause}") } else { shown };
        match error {
            _ if cause.contains("invalid peer certificate") => anyhow!(
                "the certificate of the server for {address} is not trusted ({cause}); check the endpoint's name, or name its authority's file in {}",
                certificates::variable(address.provider)
            ),
            _ if is_about_the_bucket(&text) => {
                ErrorKind::NotFound.error(format!("there is no bucket {:?}; create it, or check the URL and the endpoint", address.bucket))
            }
            Error::NotFound { .. } if name == MANIFEST_FILE => {
                ErrorKind::NotFound.error(format!("{address} is not a snapshot: it has no {MANIFEST_FILE}, which is written last; check the URL, or push or take the snapshot again"))
            }
            Error::NotFound { .. } => Damage::new(&self.url().join(name), 0, "it is missing").into(),
            _ if matches!(status(&text), Some(401 | 403))
                || matches!(error, Error::PermissionDenied { .. } | Error::Unauthenticated { .. }) =>
            {
                anyhow!(
                    "the credentials were refused for {address} ({}); check {}, and what they are allowed",
                    if code.is_empty() { "no reason given" } else { &code },
                    Access::remedy(address.provider)
                )
            }
            _ if code == "InvalidRange" => Damage::new(&self.url().join(name), 0, "it ends early").into(),
            _ => anyhow!(
                "a request for {address}/{name} has failed: {shown} {code}; check the endpoint, the region and the network, and try again"
            ),
        }
    }
}

pub fn wrong_length(url: PathBuf, found: u64, len: u64) -> Damage {
    Damage::new(&url, found.min(len), format!("it has {found} bytes instead of {len}"))
}

pub fn is_about_the_bucket(text: &str) -> bool {
    ["<Code>NoSuchBucket<", "<Code>ContainerNotFound<"].iter().any(|code| text.contains(code))
}

/// The library tells it only in its text.
fn status(text: &str) -> Option<u16> {
    text.split_once("status code: ")?.1.get(..3)?.parse().ok()
}

/// Whether the server has said that it will not act on the request. After any other failure it may yet.
pub fn is_turned_down(text: &str) -> bool {
    status(text).is_some_and(|status| status < 500 || status == 503)
}

/// Timeouts, conflicts and throttling may pass.
pub fn is_refusal(text: &str) -> bool {
    status(text).is_some_and(|status| (300..500).contains(&status) && ![408, 409, 429].contains(&status))
        && !text.contains("RequestTimeout")
}
