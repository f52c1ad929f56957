//! Credentials and endpoints, from where each provider's own CLI finds them.

mod aws_profile;
mod azure_names;
pub mod certificates;
mod variables;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::{ClientOptions, ObjectStore, RetryConfig};
use serde::{Deserialize, Serialize};

use super::address::{Address, Provider};
use super::network;
use crate::context::Context;
use crate::context::settings::parse_boolean;
use variables::Variables;

const SECRET_WORDS: [&str; 5] = ["KEY", "TOKEN", "SECRET", "SAS", "CONNECTION_STRING"];
const NEEDS_OPT_IN: &str = "that asks the instance's metadata service, which needs RUNSNAP_INSTANCE_METADATA=true";

/// Only ever in memory, and on the socket to the gofer. It has no `Debug` on purpose.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Access {
    variables: Variables,
    may_ask_instance: bool,
    is_complete: bool,
}

impl Access {
    pub fn from_environment(context: &Context) -> Result<Self> {
        let may_ask_instance = context.settings().value("instance_metadata", parse_boolean)?.unwrap_or(false);
        Ok(Self { variables: Variables::of_this_process(), may_ask_instance, is_complete: false })
    }

    /// With what the provider's files and programs add. A gofer can run none of those, so its command does this.
    pub fn completed(&self, context: &Context, address: &Address) -> Result<Self> {
        let (mut access, timeout) = (Self { is_complete: true, ..self.clone() }, context.stall_limit()? / 2);
        let variables = &mut access.variables;
        match address.provider {
            _ if self.is_complete => {}
            Provider::Amazon => {
                let has_credentials = self.has_credentials(Provider::Amazon);
                network::wait(
                    network::runtime()?,
                    aws_profile::fill(variables, has_credentials, self.may_ask_instance, timeout),
                )?;
            }
            Provider::Google => {
                variables.fill_from("GOOGLE_BEARER_TOKEN", "CLOUDSDK_AUTH_ACCESS_TOKEN");
                let home = std::env::var_os("HOME").map(|home| PathBuf::from(home).join(".config/gcloud"));
                let gcloud = variables.get("CLOUDSDK_CONFIG").map(PathBuf::from).or(home);
                let file = gcloud
                    .map(|gcloud| gcloud.join("application_default_credentials.json"))
                    .filter(|file| file.exists());
                variables.fill(
                    "GOOGLE_APPLICATION_CREDENTIALS",
                    file.as_ref().and_then(|file| file.to_str()),
                    "gcloud's default file",
                );
            }
            Provider::Azure => {
                azure_names::fill(variables)?;
                network::wait(network::runtime()?, azure_names::fill_token_of_login(variables))?;
            }
        }
        Ok(access)
    }

    pub fn variable_names(&self) -> impl Iterator<Item = String> {
        self.variables.iter().map(|(name, _)| name.into())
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
                "GOOGLE_BEARER_TOKEN",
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
                "AZURE_STORAGE_USE_EMULATOR",
            ],
        };
        let has = |name: &str| match name.ends_with("SKIP_SIGNATURE") || name.ends_with("USE_EMULATOR") {
            true => self.variables.is_on(name),
            false => self.variables.get(name).is_some(),
        };
        ways.iter().any(|names| names.split('+').all(has))
    }

    pub fn remedy(provider: Provider) -> &'static str {
        match provider {
            Provider::Amazon => "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
            Provider::Google => "GOOGLE_APPLICATION_CREDENTIALS",
            Provider::Azure => "AZURE_STORAGE_ACCOUNT and AZURE_STORAGE_KEY, or AZURE_STORAGE_CONNECTION_STRING",
        }
    }

    pub(super) fn client(
        &self,
        address: &Address,
        options: ClientOptions,
        retry: RetryConfig,
    ) -> Result<Arc<dyn ObjectStore>> {
        let (provider, variables) = (address.provider, &self.variables);
        variables.check(provider)?;
        if !self.may_ask_instance {
            let is_managed =
                provider == Provider::Azure && variables.get("AZURE_CREDENTIAL_TYPE") == Some("managed_identity");
            ensure!(!is_managed, "AZURE_CREDENTIAL_TYPE is managed_identity; {NEEDS_OPT_IN}");
            ensure!(
                self.has_credentials(provider),
                "there are no credentials for {address}; set {}, or RUNSNAP_INSTANCE_METADATA=true to use the instance's own",
                Self::remedy(provider)
            );
        }
        // Whoever names an http:// endpoint means it.
        let is_plain = variables.has_plain_endpoint(provider)
            || (provider == Provider::Azure && variables.is_on("AZURE_STORAGE_USE_EMULATOR"));
        let options = certificates::add(options.with_allow_http(is_plain), variables, provider)?;
        let lacks_authorities = |error: &object_store::Error| format!("{error:?}").contains("No CA certificates");
        match self.build(address, options.clone(), retry.clone()) {
            Err(error) if lacks_authorities(&error) && is_plain => {
                self.build(address, options.with_no_system_certificates(true), retry)
            }
            built => built,
        }
        .map_err(|error| match lacks_authorities(&error) {
            true => anyhow!(
                "this host has no CA certificates; install ca-certificates, or name a file of them in {}",
                certificates::variable(provider)
            ),
            false => anyhow!(
                "cannot set up {address}: {}; check {}",
                self.redact(&error.to_string()),
                Self::remedy(provider)
            ),
        })
    }

    fn build(
        &self,
        address: &Address,
        options: ClientOptions,
        retry: RetryConfig,
    ) -> object_store::Result<Arc<dyn ObjectStore>> {
        macro_rules! build {
            ($builder:expr) => {{
                let settings = self.variables.of(address.provider);
                let settings =
                    settings.filter_map(|(name, value)| Some((name.to_ascii_lowercase().parse().ok()?, value)));
                let builder = $builder.with_client_options(options).with_retry(retry);
                let builder = settings.fold(builder, |builder, (key, value)| builder.with_config(key, value));
                builder.with_url(address.root()).build().map(|store| Arc::new(store) as _)
            }};
        }
        match address.provider {
            Provider::Amazon => build!(AmazonS3Builder::new()),
            Provider::Google => build!(GoogleCloudStorageBuilder::new()),
            Provider::Azure => build!(MicrosoftAzureBuilder::new()),
        }
    }
}

/// Those that the client library would be given. None if any is refused.
#[cfg(any(test, feature = "fuzzing"))]
pub fn checked_variables<'a>(
    provider: Provider,
    pairs: impl Iterator<Item = (&'a str, &'a str)>,
) -> Vec<(String, String)> {
    let mut variables = Variables::default();
    pairs.for_each(|(name, value)| variables.fill(&name.to_ascii_uppercase(), Some(value), name));
    let is_accepted = azure_names::fill(&mut variables).and_then(|()| variables.check(provider)).is_ok();
    variables.of(provider).filter(|_| is_accepted).map(|(name, value)| (name.into(), value.into())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn access(pairs: &[(&str, &str)]) -> Access {
        let mut variables = Variables::default();
        pairs.iter().for_each(|(name, value)| variables.fill(name, Some(value), name));
        Access { variables, ..Access::default() }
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
