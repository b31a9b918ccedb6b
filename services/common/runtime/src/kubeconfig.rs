//! Finding the program's own Kubernetes credentials, as kubectl does.

use std::path::{Path, PathBuf};
use std::{env, time::Duration};

use anyhow::{Context, anyhow};
use http::{HeaderValue, header::USER_AGENT};
use kube::Config;
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// `path`, else the files in `KUBECONFIG`, else `~/.kube/config`, else the Pod's ServiceAccount.
pub async fn load(
    program: &'static str,
    path: Option<&Path>,
    context: Option<&str>,
) -> anyhow::Result<Config> {
    let files = match path {
        Some(path) => vec![path.to_owned()],
        None => default_files(),
    };
    let mut config = if files.is_empty() {
        Config::incluster()
            .map_err(|_| anyhow!("found no kubeconfig: set KUBECONFIG to one that exists"))?
    } else {
        let merged = files
            .iter()
            .try_fold(Kubeconfig::default(), |merged, file| {
                anyhow::Ok(merged.merge(read(file)?)?)
            })?;
        let options = KubeConfigOptions {
            context: context.map(str::to_owned),
            ..KubeConfigOptions::default()
        };
        Config::from_custom_kubeconfig(merged, &options)
            .await
            .context("the kubeconfig is not usable")?
    };
    config.connect_timeout = Some(CONNECT_TIMEOUT);
    offramp_kinds::api::close_silent_connections(&mut config);
    config
        .headers
        .push((USER_AGENT, HeaderValue::from_static(program)));
    Ok(config)
}

/// kubectl passes over entries of `KUBECONFIG` that do not exist.
fn default_files() -> Vec<PathBuf> {
    let listed: Vec<PathBuf> = match env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => env::split_paths(&list).collect(),
        None => env::home_dir()
            .map(|home| home.join(".kube/config"))
            .into_iter()
            .collect(),
    };
    listed.into_iter().filter(|file| file.exists()).collect()
}

fn read(file: &Path) -> anyhow::Result<Kubeconfig> {
    Kubeconfig::read_from(file).map_err(|error| match error {
        KubeconfigError::ReadConfig(cause, _) => {
            anyhow!("cannot read the kubeconfig {}: {cause}", file.display())
        }
        // The parser's message quotes the file, which holds credentials.
        _ => anyhow!(
            "{} is not a valid kubeconfig; `kubectl config view` shows where",
            file.display()
        ),
    })
}
