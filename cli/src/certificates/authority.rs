//! The authority that offramp makes for itself, and the one certificate that all its services present.

use jiff::{Timestamp, ToSpan, tz::TimeZone};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};

/// infra-teardown comes last, because it alone can be switched off.
pub(super) const SERVICES: [&str; 4] =
    ["drain", "node-deletion", "scale-planner", "infra-teardown"];
const VALID_YEARS: i16 = 10;

/// A certificate and its key, both as PEM.
pub(super) struct Pair {
    pub certificate: String,
    pub key: String,
}

pub(super) fn new_authority(now: Timestamp) -> anyhow::Result<Pair> {
    let key = KeyPair::generate()?;
    Ok(Pair {
        certificate: authority_params(now)?.self_signed(&key)?.pem(),
        key: key.serialize_pem(),
    })
}

/// A certificate for the services in `namespace`, with a new key.
pub(super) fn issue(authority_key: &str, namespace: &str, now: Timestamp) -> anyhow::Result<Pair> {
    // These two are for kubectl port-forward.
    let mut names = vec!["localhost".to_owned(), "127.0.0.1".to_owned()];
    for service in SERVICES {
        names.push(format!("offramp-{service}"));
        names.push(format!("offramp-{service}.{namespace}"));
        names.push(format!("offramp-{service}.{namespace}.svc"));
    }
    let mut params = params("offramp-services", names, now)?;
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    params.use_authority_key_identifier_extension = true;

    // A certificate refers to its issuer by name and key alone, and the authority's name never changes.
    let issuer = Issuer::new(authority_params(now)?, KeyPair::from_pem(authority_key)?);
    let key = KeyPair::generate()?;
    Ok(Pair {
        certificate: params.signed_by(&key, &issuer)?.pem(),
        key: key.serialize_pem(),
    })
}

fn authority_params(now: Timestamp) -> anyhow::Result<CertificateParams> {
    let mut params = params("offramp", Vec::new(), now)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    Ok(params)
}

fn params(
    common_name: &str,
    names: Vec<String>,
    now: Timestamp,
) -> anyhow::Result<CertificateParams> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name = DistinguishedName::new();
    params
        .distinguished_name
        .push(DnType::CommonName, common_name);

    // Another Node's clock may be behind this one's, so the certificate is valid from yesterday.
    let today = now.to_zoned(TimeZone::UTC).date();
    let midnight = |day: jiff::civil::Date| {
        rcgen::date_time_ymd(
            day.year().into(),
            day.month().unsigned_abs(),
            day.day().unsigned_abs(),
        )
    };
    params.not_before = midnight(today.yesterday()?);
    params.not_after = midnight(today.checked_add(VALID_YEARS.years())?);
    Ok(params)
}
