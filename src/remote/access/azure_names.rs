//! The variables of Azure's own CLI, under the names that the client library reads.

use anyhow::{Context, Result, anyhow, ensure};
use object_store::azure::{AzureCredential, MicrosoftAzureBuilder};

use super::variables::Variables;

const CONNECTION: &str = "AZURE_STORAGE_CONNECTION_STRING";
const ACCOUNT: &str = "AZURE_STORAGE_ACCOUNT_NAME";
const KEY: &str = "AZURE_STORAGE_ACCOUNT_KEY";
const ENDPOINT: &str = "AZURE_STORAGE_ENDPOINT";

pub fn fill(variables: &mut Variables) -> Result<()> {
    if let Some(text) = variables.get(CONNECTION).map(String::from) {
        let split = |part: &str| {
            part.split_once('=').map(|(name, value)| (name.trim().to_lowercase(), value.trim().to_owned()))
        };
        let parts: Option<Vec<_>> = text.split(';').filter(|part| !part.trim().is_empty()).map(split).collect();
        let remedy =
            || format!("{CONNECTION} is malformed; copy it again, without quotes, and set it in quotes in a shell");
        let parts = parts.filter(|_| !text.starts_with(['"', '\''])).with_context(remedy)?;
        let part = |wanted: &str| parts.iter().find(|(name, _)| name == wanted).map(|(_, value)| value.as_str());
        ensure!(
            ["accountname", "blobendpoint", "usedevelopmentstorage"].into_iter().any(|name| part(name).is_some()),
            remedy()
        );
        let in_suffix = part("accountname").zip(part("endpointsuffix")).map(|(account, suffix)| {
            format!("{}://{account}.blob.{suffix}", part("defaultendpointsprotocol").unwrap_or("https"))
        });
        // A SAS needs no account, but the library wants one.
        let account = part("accountname").or(part("sharedaccesssignature").map(|_| "account"));
        for (name, value) in [
            (ACCOUNT, account),
            (KEY, part("accountkey")),
            ("AZURE_STORAGE_SAS_TOKEN", part("sharedaccesssignature")),
            (ENDPOINT, part("blobendpoint").or(in_suffix.as_deref())),
            ("AZURE_STORAGE_USE_EMULATOR", part("usedevelopmentstorage")),
        ] {
            variables.fill(name, value, CONNECTION);
        }
    }
    for (name, other) in
        [(ACCOUNT, "AZURE_STORAGE_ACCOUNT"), (KEY, "AZURE_STORAGE_KEY"), (ENDPOINT, "AZURE_STORAGE_SERVICE_ENDPOINT")]
    {
        variables.fill_from(name, other);
    }
    Ok(())
}

/// Asks `az` now, since a gofer may run no program.
pub async fn fill_token_of_login(variables: &mut Variables) -> Result<()> {
    let is_chosen = |name, value| variables.get(name) == Some(value);
    if !(is_chosen("AZURE_STORAGE_AUTH_MODE", "login")
        || is_chosen("AZURE_CREDENTIAL_TYPE", "azure_cli")
        || variables.is_on("AZURE_USE_AZURE_CLI"))
    {
        return Ok(());
    }
    let builder = MicrosoftAzureBuilder::new().with_account("any").with_container_name("any").with_use_azure_cli(true);
    let options = object_store::ClientOptions::new().with_no_system_certificates(true);
    let credential = builder.with_client_options(options).build()?.credentials().get_credential().await;
    let credential = credential.map_err(|error| anyhow!("`az` gives no token: {error}; run `az login`"))?;
    if let AzureCredential::BearerToken(token) = &*credential {
        variables.remove("AZURE_CREDENTIAL_TYPE");
        variables.fill("AZURE_STORAGE_TOKEN", Some(token), "the token of `az`");
    }
    Ok(())
}
