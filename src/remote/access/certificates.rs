//! The authorities that a connection trusts.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use object_store::{Certificate, ClientOptions};

use super::variables::Variables;
use crate::remote::address::Provider;

/// The variable in which the provider's own CLI takes a file of them.
pub fn variable(provider: Provider) -> &'static str {
    match provider {
        Provider::Amazon => "AWS_CA_BUNDLE",
        Provider::Google => "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE",
        Provider::Azure => "REQUESTS_CA_BUNDLE",
    }
}

fn read(path: &Path, origin: &str) -> Result<Vec<Certificate>> {
    let read = || {
        let certificates = Certificate::from_pem_bundle(&std::fs::read(path)?)?;
        ensure!(!certificates.is_empty(), "it holds no certificate");
        anyhow::Ok(certificates)
    };
    read().with_context(|| format!("{origin} is {path:?}; name a PEM file of certificates, or unset it"))
}

/// As in those CLIs, such a file takes the place of the system's.
pub fn add(options: ClientOptions, variables: &Variables, provider: Provider) -> Result<ClientOptions> {
    let in_environment =
        |name| std::env::var(name).ok().map(|path| (path.trim().to_owned(), name)).filter(|(path, _)| !path.is_empty());
    let name = variable(provider);
    let own =
        variables.get(name).map(|path| (path.to_owned(), variables.origin(name))).or_else(|| in_environment(name));
    let has_directory = std::env::var_os("SSL_CERT_DIR").is_some() && own.is_none();
    match own.or_else(|| in_environment("SSL_CERT_FILE")).map(|(path, origin)| read(path.as_ref(), origin)) {
        Some(Ok(all)) => Ok(all
            .into_iter()
            .fold(options.with_no_system_certificates(!has_directory), ClientOptions::with_root_certificate)),
        // Plain HTTP needs none.
        Some(Err(error)) if !variables.has_plain_endpoint(provider) => Err(error),
        _ => Ok(options),
    }
}
