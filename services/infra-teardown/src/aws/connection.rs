//! The SDK's HTTP client. Its default one would bring a second TLS provider.

use std::{env, fs};

use aws_sdk_ec2::config::SharedHttpClient;
use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::tls::rustls_provider::CryptoMode;
use aws_smithy_http_client::tls::{Provider, TlsContext, TrustStore};
use aws_smithy_http_client::{Builder, Connector};
use offramp::{ErrorReason, Failure};
use rustls::RootCertStore;
use rustls::pki_types::{CertificateDer, pem::PemObject};

/// Like the AWS CLI, it follows `HTTPS_PROXY`, `HTTP_PROXY`, `NO_PROXY` and `AWS_CA_BUNDLE`.
pub(super) fn http_client() -> Result<SharedHttpClient, Failure> {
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
