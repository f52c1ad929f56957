//! `~/.aws`, read by Amazon's own crates. What it says fills the variables that are not set.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use aws_config::profile::{ProfileFileCredentialsProvider, ProfileSet};
use aws_config::provider_config::ProviderConfig;
use aws_credential_types::credential_fn::provide_credentials_fn;
use aws_credential_types::provider::ProvideCredentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_runtime::env_config::EnvConfigValue;
use aws_runtime::env_config::file::EnvConfigFiles;
use aws_types::os_shim_internal::{Env, Fs};

use super::variables::Variables;

/// The keys of which a profile has one if it gives credentials.
const SOURCES: [&str; 6] =
    ["aws_access_key_id", "role_arn", "credential_process", "sso_session", "sso_start_url", "login_session"];

/// `has_credentials` says that the variables give them already.
pub async fn fill(
    variables: &mut Variables,
    has_credentials: bool,
    may_ask_instance: bool,
    timeout: Duration,
) -> Result<()> {
    variables.fill_from("AWS_PROFILE", "AWS_DEFAULT_PROFILE");
    let named = variables.get("AWS_PROFILE").map(String::from);
    let name = named.clone().unwrap_or("default".into());
    let profiles = match aws_config::profile::load(
        &Fs::real(),
        &Env::real(),
        &EnvConfigFiles::default(),
        Some(name.clone().into()),
    )
    .await
    {
        Ok(profiles) => profiles,
        Err(_) if has_credentials && named.is_none() => return Ok(()),
        Err(error) => bail!("cannot read the AWS profiles: {:#}; correct that file", anyhow!(error)),
    };
    let Some(profile) = profiles.get_profile(&name) else {
        return named.map_or(Ok(()), |name| {
            bail!("AWS_PROFILE is {name:?}, and there is no such profile; check ~/.aws/config and HOME")
        });
    };
    let origin = |key: &str| format!("{key} in the AWS profile {name:?}");
    for (variable, key) in [("AWS_DEFAULT_REGION", "region"), ("AWS_CA_BUNDLE", "ca_bundle")] {
        variables.fill(variable, profile.get(key), &origin(key));
    }
    if variables.get("AWS_ENDPOINT").is_none() {
        variables.fill("AWS_ENDPOINT_URL", endpoint(&profiles).as_deref(), &origin("endpoint_url"));
    }
    if has_credentials || SOURCES.iter().all(|key| profile.get(key).is_none()) {
        return Ok(());
    }

    let region = variables.get("AWS_REGION").or(variables.get("AWS_DEFAULT_REGION")).unwrap_or("us-east-1");
    let config = ProviderConfig::without_region().with_region(Some(aws_config::Region::new(region.to_owned())));
    let mut provider = ProfileFileCredentialsProvider::builder().configure(&config).profile_name(&name);
    for source in ["Ec2InstanceMetadata", "EcsContainer"].into_iter().filter(|_| !may_ask_instance) {
        let refuse = || async { Err(CredentialsError::not_loaded(super::NEEDS_OPT_IN)) };
        provider = provider.with_custom_provider(source, provide_credentials_fn(refuse));
    }
    let keys = match tokio::time::timeout(timeout, provider.build().provide_credentials()).await {
        Ok(Ok(keys)) => keys,
        Ok(Err(error)) => {
            bail!("the AWS profile {name:?} gives no credentials: {:#}; correct it, or log in again", anyhow!(error))
        }
        Err(_) => bail!("the AWS profile {name:?} has not given its credentials in time; check its source"),
    };
    for (variable, value) in [
        ("AWS_ACCESS_KEY_ID", Some(keys.access_key_id())),
        ("AWS_SECRET_ACCESS_KEY", Some(keys.secret_access_key())),
        ("AWS_SESSION_TOKEN", keys.session_token()),
    ] {
        variables.remove(variable);
        variables.fill(variable, value, &origin(&variable.to_lowercase()));
    }
    Ok(())
}

/// That of the profile's `services` section, or else its own.
fn endpoint(profiles: &ProfileSet) -> Option<String> {
    let setting = EnvConfigValue::new().profile("endpoint_url").service_id("S3");
    setting.load(&Env::from_slice(&[]), Some(profiles)).map(|(value, _)| value.into_owned())
}
