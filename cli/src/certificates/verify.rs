//! Checking a TLS Secret as the services and their callers will, with the library that they use.

use anyhow::Context;
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject};
use rustls::{RootCertStore, server::ParsedCertificate, sign::CertifiedKey};

use super::authority::{Pair, SERVICES};

/// No error quotes the PEM, which may hold a key.
pub(super) fn verify(authority: &str, served: &Pair, namespace: &str) -> anyhow::Result<()> {
    anyhow::ensure!(
        !authority.contains("PRIVATE KEY"),
        "ca.crt holds a private key"
    );
    let mut roots = RootCertStore::empty();
    for certificate in certificates(authority).context("ca.crt is not a PEM certificate")? {
        roots
            .add(certificate)
            .context("ca.crt is not a valid certificate")?;
    }
    let chain = certificates(&served.certificate).context("tls.crt is not a PEM certificate")?;
    let key = PrivateKeyDer::from_pem_slice(served.key.as_bytes()).ok();
    let key = key.context("tls.key is not a PEM private key")?;

    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, and none is made here"
    )]
    let crypto = rustls::crypto::ring::default_provider();
    let pair = CertifiedKey::from_der(chain, key, &crypto)
        .context("tls.crt and tls.key do not belong together")?;
    let own = ParsedCertificate::try_from(pair.end_entity_cert()?)?;
    let algorithms = crypto.signature_verification_algorithms.all;
    verify_server_cert_signed_by_trust_anchor(
        &own,
        &roots,
        &pair.cert[1..],
        UnixTime::now(),
        algorithms,
    )
    .context("tls.crt does not verify against ca.crt")?;
    let [always_on @ .., _] = SERVICES;
    for service in always_on {
        let name = format!("offramp-{service}.{namespace}.svc");
        verify_server_name(&own, &ServerName::try_from(name.as_str())?)
            .with_context(|| format!("tls.crt does not name {name}"))?;
    }
    Ok(())
}

/// None unless there is at least one, and all of them can be read.
fn certificates(pem: &str) -> Option<Vec<CertificateDer<'static>>> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    all.ok().filter(|all| !all.is_empty())
}

#[cfg(test)]
mod tests {
    use jiff::{SignedDuration, Timestamp};

    use super::super::authority::{issue, new_authority};
    use super::*;

    #[test]
    fn only_a_secret_that_would_serve_is_accepted() {
        let now = Timestamp::now();
        let long_ago = now - SignedDuration::from_hours(11 * 365 * 24);
        let (own, other) = (new_authority(now).unwrap(), new_authority(now).unwrap());
        let issued = |namespace, time| issue(&own.key, namespace, time).unwrap();
        let good = || issued("home", now);
        let authority = || own.certificate.clone();
        let broken = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
        let cases = [
            (
                "changeme".to_owned(),
                good(),
                "ca.crt is not a PEM certificate",
            ),
            (
                authority() + broken,
                good(),
                "ca.crt is not a valid certificate",
            ),
            (authority() + &own.key, good(), "holds a private key"),
            (other.certificate.clone(), good(), "does not verify"),
            (authority(), issued("home", long_ago), "expired"),
            (
                authority(),
                issued("elsewhere", now),
                "does not name offramp-drain.home.svc",
            ),
            (
                authority(),
                Pair {
                    key: good().key,
                    ..good()
                },
                "do not belong together",
            ),
            (
                authority(),
                Pair {
                    key: "changeme".into(),
                    ..good()
                },
                "tls.key is not",
            ),
            (
                authority(),
                Pair {
                    certificate: "changeme".into(),
                    ..good()
                },
                "tls.crt is not",
            ),
        ];
        for (authority, served, cause) in cases {
            let error = format!("{:#}", verify(&authority, &served, "home").unwrap_err());
            assert!(error.contains(cause), "{cause}: {error}");
        }
        // While an authority is being replaced, both are trusted.
        verify(&(other.certificate + &own.certificate), &good(), "home").unwrap();
    }
}
