//! The SDK's HTTP client. Its default one would bring a second TLS provider.

use std::{env, fs};

use aws_sdk_ec2::config::SharedHttpClient;
use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::tls::rustls_provider::CryptoMode;
use aws_smithy_http_client::tls::{Provider, TlsContext, TrustStore};
use aws_smithy_http_client::{Builder, Connector};
use hyper_util::client::proxy::matcher::Matcher;
use offramp::{ErrorReason, Failure};
use rustls::RootCertStore;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use tonic::transport::Uri;

/// Like the AWS CLI, it follows `HTTPS_PROXY`, `HTTP_PROXY`, `NO_PROXY` and `AWS_CA_BUNDLE`.
pub(super) fn http_client() -> Result<SharedHttpClient, Failure> {
    for name in ["HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY"] {
        check_proxy(name)?;
        check_proxy(&name.to_lowercase())?;
    }
    let tls = match env::var("AWS_CA_BUNDLE")
        .ok()
        .filter(|path| !path.is_empty())
    {
        None => TlsContext::default(),
        Some(path) => trusting(&path).map_err(|problem| {
            Failure::new(
                ErrorReason::InvalidConfiguration,
                format!("AWS_CA_BUNDLE names {path}: {problem}"),
            )
            .with_remedy("Name a file of PEM certificates, or unset it.")
        })?,
    };
    Ok(
        Builder::new().build_with_connector_fn(move |settings, components| {
            let mut connector = Connector::builder().proxy_config(ProxyConfig::from_env());
            connector.set_connector_settings(settings.cloned());
            connector.set_sleep_impl(components.and_then(|it| it.sleep_impl()));
            connector
                .tls_provider(Provider::Rustls(CryptoMode::Ring))
                .tls_context(tls.clone())
                .build()
        }),
    )
}

/// The SDK ignores a proxy URL that it cannot parse, and connects without it. This asks the SDK's own parser first.
/// The error leaves the URL out, since it may hold a password.
fn check_proxy(variable: &str) -> Result<(), Failure> {
    let url = env::var(variable).unwrap_or_default();
    let matcher = Matcher::builder().all(url.as_str()).build();
    // The matcher has a proxy for every destination if the URL parsed, and for none if it did not.
    let any_destination = Uri::from_static("https://aws");
    if url.is_empty() || matcher.intercept(&any_destination).is_some() {
        return Ok(());
    }
    Err(Failure::new(
        ErrorReason::InvalidConfiguration,
        format!("{variable} is not the URL of a proxy"),
    )
    .with_remedy("Write it as http://HOST:PORT, or unset it."))
}

fn trusting(path: &str) -> Result<TlsContext, Box<dyn std::error::Error>> {
    let bundle = fs::read(path)?;
    // The SDK panics on a certificate that it cannot use.
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(&bundle) {
        roots.add(certificate?)?;
    }
    if roots.is_empty() {
        return Err("it holds no certificate".into());
    }
    let store = TrustStore::empty().with_pem_certificate(bundle);
    Ok(TlsContext::builder().with_trust_store(store).build()?)
}
