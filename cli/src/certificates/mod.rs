//! `certificates`: makes the services' TLS Secret, and publishes its authority for callers. The chart's Job runs it.
//!
//! It never replaces an authority, because callers keep copies of it. The certificate and the authority's key share
//! one Secret, so that two runs at once cannot leave a certificate beside the wrong authority. Nothing is written or
//! published that does not verify.

mod authority;
mod verify;

use anyhow::Context;
use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::api::{ObjectMeta, Patch, PatchParams, PostParams};
use kube::{Api, ResourceExt};
use offramp_clusters::{explain, request, with_timeout};
use offramp_kinds::marks;
use serde::Serialize;

use crate::{Ending, session::Session};

const OWN_SECRET: &str = "offramp-tls";
const PUBLISHED_AUTHORITY: &str = "offramp-ca";
const AUTHORITY_CERTIFICATE: &str = "ca.crt";
const AUTHORITY_KEY: &str = "ca.key";

/// Make or renew the services' certificate, and publish its authority in the ConfigMap offramp-ca
#[derive(clap::Args)]
#[command(
    after_help = "Give offramp's own namespace with -n.\n\nExample:\n  kubectl offramp certificates -n offramp-system --renew"
)]
pub(crate) struct Args {
    /// Replace the certificate and its key. The authority stays, so callers notice nothing
    #[arg(long, conflicts_with = "from_secret")]
    renew: bool,
    /// Make nothing, and publish the ca.crt of this Secret
    #[arg(long, value_name = "NAME")]
    from_secret: Option<String>,
}

#[derive(Clone, Copy, Serialize)]
enum Change {
    Created,
    Renewed,
    Unchanged,
}

#[derive(Serialize)]
struct Outcome {
    secret: String,
    change: Change,
}

pub(crate) async fn run(args: Args, session: &Session) -> anyhow::Result<Ending> {
    // In the kubeconfig's own namespace, a key that nothing uses would be made, and reported as a success.
    let namespace = session
        .chosen_namespace()?
        .context("name offramp's own namespace, as in -n offramp-system")?;
    let client = session.client().await?;
    let secrets = Api::namespaced(client.clone(), namespace);

    let (secret, change) = if let Some(name) = &args.from_secret {
        offramp::text::check_name("the Secret's name", name)?;
        (read(&secrets, name).await?, Change::Unchanged)
    } else if args.renew {
        (renew(&secrets, namespace).await?, Change::Renewed)
    } else {
        create_if_absent(&secrets, namespace).await?
    };
    let authority = verified_authority(&secret, namespace).with_context(|| {
        format!(
            "Secret {} is unusable, so nothing is published",
            secret.name_any()
        )
    })?;
    publish(&Api::namespaced(client, namespace), authority).await?;

    let outcome = Outcome {
        secret: format!("{namespace}/{}", secret.name_any()),
        change,
    };
    session.show(&outcome, |page, outcome| {
        let change = match outcome.change {
            Change::Created => "has a new authority and certificate",
            Change::Renewed => "has a new certificate, which the Pods pick up within two minutes",
            Change::Unchanged => "is unchanged",
        };
        page.line(&format!("Secret {} {change}.", outcome.secret));
        page.line(&format!(
            "ConfigMap {PUBLISHED_AUTHORITY} holds its authority."
        ));
    })?;
    Ok(Ending::Done)
}

async fn read(secrets: &Api<Secret>, name: &str) -> anyhow::Result<Secret> {
    Ok(request(&format!("reading Secret {name}"), secrets.get(name)).await?)
}

async fn create_if_absent(
    secrets: &Api<Secret>,
    namespace: &str,
) -> anyhow::Result<(Secret, Change)> {
    let doing = format!("reading Secret {OWN_SECRET}");
    if let Some(existing) = request(&doing, secrets.get_opt(OWN_SECRET)).await? {
        return Ok((existing, Change::Unchanged));
    }

    let now = Timestamp::now();
    let authority = authority::new_authority(now)?;
    let mut secret = Secret {
        metadata: metadata(OWN_SECRET),
        type_: Some("kubernetes.io/tls".to_owned()),
        ..Secret::default()
    };
    put_certificate(
        &mut secret,
        authority::issue(&authority.key, namespace, now)?,
    );
    put(&mut secret, AUTHORITY_CERTIFICATE, authority.certificate);
    put(&mut secret, AUTHORITY_KEY, authority.key);
    verified_authority(&secret, namespace)?;

    match with_timeout(secrets.create(&PostParams::default(), &secret)).await {
        Ok(created) => Ok((created, Change::Created)),
        // Another run was quicker. Its authority is the one to publish.
        Err(kube::Error::Api(status)) if status.code == 409 => {
            Ok((read(secrets, OWN_SECRET).await?, Change::Unchanged))
        }
        Err(error) => Err(explain(&format!("creating Secret {OWN_SECRET}"), &error).into()),
    }
}

async fn renew(secrets: &Api<Secret>, namespace: &str) -> anyhow::Result<Secret> {
    let mut secret = read(secrets, OWN_SECRET).await?;
    let key = entry(&secret, AUTHORITY_KEY).context(
        "only a certificate that this command made can be renewed. cert-manager renews its own. \
         To replace any other, delete the Secret and run this without --renew: \
         that makes a new authority, which callers must be given",
    )?;
    let issued = authority::issue(&key, namespace, Timestamp::now())
        .with_context(|| format!("signing with the {AUTHORITY_KEY} of Secret {OWN_SECRET}"))?;
    put_certificate(&mut secret, issued);
    verified_authority(&secret, namespace).with_context(|| {
        format!(
            "Secret {OWN_SECRET} is left as it is, because this command renews only under an authority that it made, \
             and that is still intact"
        )
    })?;

    let doing = format!("updating Secret {OWN_SECRET}");
    let params = PostParams::default();
    Ok(request(&doing, secrets.replace(OWN_SECRET, &params, &secret)).await?)
}

/// The Secret's authority, if its certificate would serve callers who trust that.
fn verified_authority(secret: &Secret, namespace: &str) -> anyhow::Result<String> {
    let authority = entry(secret, AUTHORITY_CERTIFICATE)?;
    let served = authority::Pair {
        certificate: entry(secret, "tls.crt")?,
        key: entry(secret, "tls.key")?,
    };
    verify::verify(&authority, &served, namespace)?;
    Ok(authority)
}

/// Callers need the authority, and must not be able to read the key beside it.
async fn publish(config_maps: &Api<ConfigMap>, authority: String) -> anyhow::Result<()> {
    let published = ConfigMap {
        metadata: metadata(PUBLISHED_AUTHORITY),
        data: Some([(AUTHORITY_CERTIFICATE.to_owned(), authority)].into()),
        ..ConfigMap::default()
    };
    let params = PatchParams::apply(marks::FIELD_MANAGER).force();
    request(
        &format!("writing ConfigMap {PUBLISHED_AUTHORITY}"),
        config_maps.patch(PUBLISHED_AUTHORITY, &params, &Patch::Apply(published)),
    )
    .await?;
    Ok(())
}

fn metadata(name: &str) -> ObjectMeta {
    // A release that began with chart 0.1.0 lists both objects. Helm would delete a replaced one by its name.
    let keep = ("helm.sh/resource-policy".to_owned(), "keep".to_owned());
    ObjectMeta {
        annotations: Some([keep].into()),
        name: Some(name.to_owned()),
        labels: Some([("app.kubernetes.io/name".to_owned(), "offramp".to_owned())].into()),
        ..ObjectMeta::default()
    }
}

fn entry(secret: &Secret, key: &str) -> anyhow::Result<String> {
    let bytes = secret
        .data
        .as_ref()
        .and_then(|data| data.get(key))
        .filter(|bytes| !bytes.0.is_empty())
        .with_context(|| format!("Secret {} has no {key}", secret.name_any()))?;
    Ok(String::from_utf8_lossy(&bytes.0).into_owned())
}

fn put_certificate(secret: &mut Secret, issued: authority::Pair) {
    put(secret, "tls.crt", issued.certificate);
    put(secret, "tls.key", issued.key);
}

fn put(secret: &mut Secret, key: &str, pem: String) {
    let data = secret.data.get_or_insert_default();
    data.insert(key.to_owned(), ByteString(pem.into_bytes()));
}
