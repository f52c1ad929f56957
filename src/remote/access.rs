//! Credentials and endpoints, from each provider's usual variables.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::{ClientOptions, ObjectStore, RetryConfig};
use serde::{Deserialize, Serialize};

use super::address::{Address, Provider};
use crate::context::Context;
use crate::context::settings::parse_boolean;

const PREFIXES: [&str; 3] = ["AWS_", "GOOGLE_", "AZURE_"];
const SECRET_WORDS: [&str; 4] = ["KEY", "TOKEN", "SECRET", "SAS"];

/// Only ever in memory, and on the socket to the gofer. It has no `Debug` on purpose.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Access {
    variables: BTreeMap<String, String>,
    may_ask_instance: bool,
}

impl Access {
    pub fn from_environment(context: &Context) -> Result<Self> {
        let variables =
            std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
        let is_ours = |(name, value): &(String, String)| {
            !value.is_empty() && PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        };
        let may_ask_instance = context.settings().value("instance_metadata", parse_boolean)?.unwrap_or(false);
        Ok(Self { variables: variables.filter(is_ours).collect(), may_ask_instance })
    }

    pub fn variable_names(&self) -> impl Iterator<Item = String> {
        self.variables.keys().cloned()
    }

    /// Servers repeat parts of a request in their errors, and some URLs carry a token.
    pub fn redact(&self, text: &str) -> String {
        let without_query =
            |word: &str| if word.contains("://") { word.split('?').next().unwrap_or("") } else { word }.to_owned();
        let text = text.split(' ').map(without_query).collect::<Vec<_>>().join(" ");
        let secrets = self
            .variables
            .iter()
            .filter(|(name, value)| value.len() >= 6 && SECRET_WORDS.iter().any(|word| name.contains(word)));
        secrets.fold(text, |text, (name, value)| text.replace(value, &format!("${name}")))
    }

    fn has_all(&self, names: &str) -> bool {
        let is_on = |name: &str, value: &str| {
            !name.ends_with("SKIP_SIGNATURE") || value == "1" || value.eq_ignore_ascii_case("true")
        };
        names.split('+').all(|name| self.variables.get(name).is_some_and(|value| is_on(name, value)))
    }

    /// Without any of these, the library would ask the instance's metadata service.
    fn has_credentials(&self, provider: Provider) -> bool {
        let ways: &[&str] = match provider {
            Provider::Amazon => {
                &["AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE+AWS_ROLE_ARN", "AWS_SKIP_SIGNATURE"]
            }
            Provider::Google => &[
                "GOOGLE_APPLICATION_CREDENTIALS",
                "GOOGLE_SERVICE_ACCOUNT",
                "GOOGLE_SERVICE_ACCOUNT_PATH",
                "GOOGLE_SERVICE_ACCOUNT_KEY",
                "GOOGLE_SKIP_SIGNATURE",
            ],
            Provider::Azure => &[
                "AZURE_STORAGE_ACCOUNT_KEY",
                "AZURE_STORAGE_ACCESS_KEY",
                "AZURE_STORAGE_SAS_KEY",
                "AZURE_STORAGE_SAS_TOKEN",
                "AZURE_STORAGE_TOKEN",
                "AZURE_CLIENT_ID+AZURE_TENANT_ID+AZURE_CLIENT_SECRET",
                "AZURE_CLIENT_ID+AZURE_TENANT_ID+AZURE_FEDERATED_TOKEN_FILE",
                "AZURE_SKIP_SIGNATURE",
            ],
        };
        let gcloud = std::env::var_os("HOME")
            .map(|home| Path::new(&home).join(".config/gcloud/application_default_credentials.json"));
        ways.iter().any(|names| self.has_all(names))
            || (provider == Provider::Google && gcloud.is_some_and(|file| file.exists()))
    }

    pub fn remedy(provider: Provider) -> &'static str {
        match provider {
            Provider::Amazon => "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
            Provider::Google => "GOOGLE_APPLICATION_CREDENTIALS",
            Provider::Azure => "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
        }
    }

    pub(super) fn client(
        &self,
        address: &Address,
        options: ClientOptions,
        retry: RetryConfig,
    ) -> Result<Arc<dyn ObjectStore>> {
        ensure!(
            self.may_ask_instance || self.has_credentials(address.provider),
            "there are no credentials for {address}; set {}, or RUNSNAP_INSTANCE_METADATA=true to use the instance's own",
            Self::remedy(address.provider)
        );
        // Whoever names an http:// endpoint means it.
        let options = options.with_allow_http(
            self.variables.iter().any(|(name, value)| name.contains("ENDPOINT") && value.starts_with("http://")),
        );
        macro_rules! build {
            ($builder:expr, $prefix:literal) => {{
                let settings = self.variables.iter().filter(|(name, _)| name.starts_with($prefix));
                let settings =
                    settings.filter_map(|(name, value)| Some((name.to_ascii_lowercase().parse().ok()?, value)));
                let builder = $builder.with_client_options(options).with_retry(retry);
                settings
                    .fold(builder, |builder, (key, value)| builder.with_config(key, value))
                    .with_url(address.root())
                    .build()
                    .map(|store| Arc::new(store) as _)
            }};
        }
        let built = match address.provider {
            Provider::Amazon => build!(AmazonS3Builder::new(), "AWS_"),
            Provider::Google => build!(GoogleCloudStorageBuilder::new(), "GOOGLE_"),
            Provider::Azure => build!(MicrosoftAzureBuilder::new(), "AZURE_"),
        };
        built.or_else(|error| {
            bail!(
                "cannot set up {address}: {}; check {}",
                self.redact(&error.to_string()),
                Self::remedy(address.provider)
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn access(variables: &[(&str, &str)]) -> Access {
        Access {
            variables: variables.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect(),
            may_ask_instance: false,
        }
    }

    /// Making a client sends nothing.
    #[test]
    fn no_client_is_made_that_would_ask_the_instance() {
        let make = |url: &str, variables| {
            access(variables).client(
                &Address::require(url.as_ref()).unwrap(),
                ClientOptions::new(),
                RetryConfig::default(),
            )
        };
        for (url, partial, whole) in [
            (
                "s3://b/x",
                &[("AWS_SKIP_SIGNATURE", "no"), ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "/x")],
                &[("AWS_ACCESS_KEY_ID", "a"), ("AWS_SECRET_ACCESS_KEY", "b")],
            ),
            (
                "az://b/x",
                &[("AZURE_CLIENT_ID", "a"), ("AZURE_TENANT_ID", "b")],
                &[("AZURE_STORAGE_ACCOUNT_NAME", "a"), ("AZURE_STORAGE_ACCOUNT_KEY", "YQ==")],
            ),
        ] {
            assert!(make(url, partial).unwrap_err().to_string().contains("no credentials"));
            make(url, whole).unwrap();
        }
        make("gs://b/x", &[("GOOGLE_SKIP_SIGNATURE", "true"), ("AWS_REGION", "x")]).unwrap();
    }

    #[test]
    fn secrets_are_taken_out_of_errors() {
        let text = access(&[("AWS_SESSION_TOKEN", "hidden-1"), ("AWS_REGION", "visible")])
            .redact("GET https://a/b?sig=hidden-2 in visible: <T>hidden-1</T>");
        assert_eq!(text, "GET https://a/b in visible: <T>$AWS_SESSION_TOKEN</T>");
    }
}
