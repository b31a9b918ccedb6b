//! What every caller of a Kubernetes API needs: type bounds, time limits, the meaning of a status
//! code, and paging.

use std::fmt::Debug;
use std::time::Duration;

use k8s_openapi::NamespaceResourceScope;
use kube::api::{ListParams, ObjectList};
use kube::core::Status;
use kube::{Config, Resource};
use serde::de::DeserializeOwned;

use crate::refusal::is_denied_by_admission;

const PAGE_SIZE: u32 = 250;

// A connection can die with no word to either end, and kube would then wait on it for ever. These
// three limits replace such a connection within a minute, even if the next one in the pool is dead too.

/// The server ends a watch after this long, so a healthy one is never silent for longer.
pub const WATCH_SECONDS: u32 = 30;
/// A connection that delivers nothing for this long is closed, whether it is in use or in the pool.
const LONGEST_SILENCE: Duration = Duration::from_secs(40);
/// How long the start of the answer to a read may take.
pub const READ_TIMEOUT: Duration = Duration::from_secs(15);
/// A write may wait 30 s for an admission webhook, and the API server gives up on it after 34 s. A client
/// that hung up sooner would learn neither the outcome nor the webhook's name.
pub const WRITE_TIMEOUT: Duration = Duration::from_secs(38);

pub fn close_silent_connections(config: &mut Config) {
    config.read_timeout = Some(LONGEST_SILENCE);
    config.reset_reader_on_write = true;
}

/// A type that can be read and watched.
pub trait Readable:
    Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static
{
}
impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static>
    Readable for K
{
}

/// Such a type whose objects live in namespaces.
pub trait Namespaced: Readable<Scope = NamespaceResourceScope> {}
impl<K: Readable<Scope = NamespaceResourceScope>> Namespaced for K {}

pub fn has_code(error: &kube::Error, code: u16) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == code)
}

/// The server understood the request and said no, as RBAC and admission do.
pub fn is_refusal(error: &kube::Error) -> bool {
    let kube::Error::Api(status) = error else {
        return false;
    };
    matches!(status.code, 400 | 403 | 422) || (status.code == 401 && is_denied_by_admission(status))
}

pub const DO_WHAT_ADMISSION_ASKS: &str =
    "Do what the message asks, or check the admission policy or webhook that it names.";

/// The object changed or went away since it was read.
pub fn is_stale(error: &kube::Error) -> bool {
    // A patch that names another object's UID fails validation, where a delete would conflict.
    let other_uid = |status: &Status| {
        status
            .details
            .iter()
            .flat_map(|it| &it.causes)
            .any(|it| it.field == "metadata.uid")
    };
    matches!(error, kube::Error::Api(status) if matches!(status.code, 404 | 409) || other_uid(status))
}

/// Treats a write to an object that has changed or gone as a success. Use it only where the object will be read
/// again, and the write decided afresh.
pub fn ignore_stale<T>(result: kube::Result<T>) -> kube::Result<()> {
    result
        .map(drop)
        .or_else(|error| if is_stale(&error) { Ok(()) } else { Err(error) })
}

/// Follows a list to its last page. Only what `keep` returns stays in memory.
pub async fn list_in_pages<K: Clone, Error, Page>(
    read_page: impl Fn(ListParams) -> Page,
    keep: impl Fn(K) -> Option<K>,
) -> Result<Vec<K>, Error>
where
    Page: Future<Output = Result<ObjectList<K>, Error>>,
{
    let mut params = ListParams::default().limit(PAGE_SIZE);
    let mut kept = Vec::new();
    loop {
        let page = read_page(params.clone()).await?;
        kept.extend(page.items.into_iter().filter_map(&keep));
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(kept);
        }
    }
}
