//! The providers' variables as people really save them. The client library takes them on trust, and panics on some.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::remote::address::Provider;

/// Each value with where it has come from, for messages. It has no `Debug` on purpose.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Variables(BTreeMap<String, (String, String)>);

impl Variables {
    /// Those of all providers.
    pub fn of_this_process() -> Self {
        let mut variables = Self::default();
        for (name, value) in std::env::vars_os() {
            let name = name.to_string_lossy();
            if ["AWS_", "GOOGLE_", "CLOUDSDK_", "AZURE_"].iter().any(|prefix| name.starts_with(prefix)) {
                variables.fill(&name, Some(&value.to_string_lossy()), &name);
            }
        }
        variables
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|(value, _)| value.as_str())
    }

    pub fn origin<'a>(&'a self, name: &'a str) -> &'a str {
        self.0.get(name).map_or(name, |(_, origin)| origin)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, (value, _))| (name.as_str(), value.as_str()))
    }

    /// Unless it has a value, or this one is blank.
    pub fn fill(&mut self, name: &str, value: Option<&str>, origin: &str) {
        if let Some(value) = value.map(str::trim).filter(|value| !value.is_empty()) {
            self.0.entry(name.into()).or_insert((value.into(), origin.into()));
        }
    }

    pub fn remove(&mut self, name: &str) {
        self.0.remove(name);
    }

    /// Gives a variable the value of another that means the same.
    pub fn fill_from(&mut self, name: &str, other: &str) {
        let value = self.get(other).map(String::from);
        self.fill(name, value.as_deref(), other);
    }

    pub fn is_on(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| ["1", "true", "on", "yes", "y"].contains(&&*value.to_lowercase()))
    }

    /// Those that the client library reads.
    pub fn of(&self, provider: Provider) -> impl Iterator<Item = (&str, &str)> {
        self.iter().filter(move |(name, _)| {
            let key = name.to_ascii_lowercase();
            match provider {
                Provider::Amazon => {
                    key.starts_with("aws_") && key.parse::<object_store::aws::AmazonS3ConfigKey>().is_ok()
                }
                Provider::Google => {
                    key.starts_with("google_") && key.parse::<object_store::gcp::GoogleConfigKey>().is_ok()
                }
                Provider::Azure => {
                    key.starts_with("azure_") && key.parse::<object_store::azure::AzureConfigKey>().is_ok()
                }
            }
        })
    }

    pub fn has_plain_endpoint(&self, provider: Provider) -> bool {
        let is_of_store = |name: &str| {
            is_url(name) && !["METADATA", "MSI", "IDENTITY", "STS", "AUTHORITY"].iter().any(|word| name.contains(word))
        };
        self.of(provider).any(|(name, value)| is_of_store(name) && value.to_lowercase().starts_with("http://"))
    }

    /// The messages leave the value out, since it may be a secret.
    pub fn check(&self, provider: Provider) -> Result<()> {
        for (name, value) in self.of(provider) {
            let (origin, has) = (self.origin(name), |words: &[&str]| words.iter().any(|word| name.contains(word)));
            ensure!(!value.starts_with(['"', '\'']), "{origin} has quotes in its value; remove them");
            // Paths, a JSON document and certificates may have any characters.
            if has(&["FILE", "GOOGLE_SERVICE_ACCOUNT", "GOOGLE_APPLICATION_CREDENTIALS", "CERTIFICATE"]) {
                continue;
            }
            let is_plain = |c: char| {
                c.is_ascii_graphic()
                    || (c == ' ' && has(&["TIMEOUT", "INTERVAL", "AGENT", "PROXY", "_IF_NOT_", "CONDITIONAL"]))
            };
            ensure!(
                value.chars().all(is_plain),
                "{origin} has a space, a line break or another stray character in it; set it again"
            );
            if is_url(name) {
                let is_web = |url: url::Url| ["http", "https"].contains(&url.scheme()) && url.query().is_none();
                let is_whole = value.parse::<http::Uri>().is_ok_and(|uri| uri.scheme().is_some())
                    && !value.contains(['<', '>', '"', '`', '\\', '#', '{', '}'])
                    && url::Url::parse(value).is_ok_and(is_web);
                ensure!(
                    is_whole,
                    "{origin} is not a URL; write it as https://HOST:PORT, or http://HOST:PORT without TLS"
                );
            } else if has(&["REGION", "ACCOUNT_NAME", "TENANT_ID"]) {
                let is_name = value.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
                ensure!(is_name, "{origin} is not a plain name; use only letters, digits and dashes");
            }
        }
        Ok(())
    }
}

fn is_url(name: &str) -> bool {
    !name.ends_with("USE_FABRIC_ENDPOINT")
        && ["ENDPOINT", "BASE_URL", "AUTHORITY_HOST"].iter().any(|word| name.contains(word))
}
