//! Finding the program's own Kubernetes credentials, as kubectl does.

use std::path::{Path, PathBuf};
use std::{env, time::Duration};

use anyhow::anyhow;
use clap::builder::BoolishValueParser;
use http::{HeaderValue, header::USER_AGENT};
use kube::Config;
use kube::config::{AuthInfo, Cluster, Kubeconfig, KubeconfigError};
use offramp_kinds::kubeconfig::{Context, read_token};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// kubectl's flags that choose a kubeconfig, or replace parts of it.
#[derive(clap::Args, Default)]
#[command(mut_args(boolean_as_in_kubectl))]
pub struct KubeconfigArgs {
    /// The kubeconfig file [default: $KUBECONFIG, then ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig context
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// The kubeconfig user
    #[arg(long, global = true, hide_short_help = true, value_name = "NAME")]
    user: Option<String>,
    /// The API server's URL
    #[arg(short, long, global = true, hide_short_help = true, value_name = "URL")]
    server: Option<String>,
    /// The PEM authority that signed the API server's certificate
    #[arg(long, global = true, hide_short_help = true, value_name = "FILE")]
    certificate_authority: Option<String>,
    /// Do not check the API server's certificate
    #[arg(long, global = true, hide_short_help = true, value_name = "BOOL")]
    insecure_skip_tls_verify: Option<bool>,
    /// A bearer token for the API server
    #[arg(long, global = true, hide_short_help = true)]
    token: Option<String>,
    /// A PEM client certificate for the API server
    #[arg(long, global = true, hide_short_help = true, value_name = "FILE")]
    client_certificate: Option<String>,
    /// Its PEM key
    #[arg(long, global = true, hide_short_help = true, value_name = "FILE")]
    client_key: Option<String>,
    /// A name for basic authentication
    #[arg(long, global = true, hide_short_help = true, requires = "password")]
    username: Option<String>,
    /// Its password
    #[arg(long, global = true, hide_short_help = true, requires = "username")]
    password: Option<String>,
    /// Act as this user
    #[arg(
        long = "as",
        global = true,
        hide_short_help = true,
        value_name = "USER"
    )]
    as_user: Option<String>,
    /// Act as a member of this group; may be repeated
    #[arg(long, global = true, hide_short_help = true, value_name = "GROUP")]
    as_group: Vec<String>,
    /// Act as the user with this UID
    #[arg(long, global = true, hide_short_help = true, value_name = "UID")]
    as_uid: Option<String>,
}

/// Lets a flag whose value is named `BOOL` be given as `--flag` or as `--flag=false`.
pub fn boolean_as_in_kubectl(flag: clap::Arg) -> clap::Arg {
    if flag.get_value_names().is_none_or(|names| names != ["BOOL"]) {
        return flag;
    }
    flag.num_args(0..=1)
        .require_equals(true)
        .default_missing_value("true")
        .value_parser(BoolishValueParser::new())
        .hide_possible_values(true)
}

impl KubeconfigArgs {
    /// Whether these flags or the environment point at any cluster.
    pub fn names_a_cluster(&self) -> bool {
        self.kubeconfig.is_some()
            || self.context.is_some()
            || self.server.is_some()
            || !default_files().is_empty()
            || Config::incluster().is_ok()
    }

    fn context(&self, kubeconfig: Kubeconfig) -> Result<Context, String> {
        // `--server` alone is enough.
        let needs_none = self.server.is_some() && self.context.is_none();
        let mut context = match needs_none && kubeconfig.current_context.is_none() {
            true => Context::default(),
            false => Context::choose(&kubeconfig, self.context.as_ref())?,
        };
        if let Some(name) = &self.user {
            let user = kubeconfig.auth_infos.iter().find(|it| it.name == *name);
            let user = user.ok_or(format!("has no user {name:?}"))?;
            context.user = user.auth_info.clone().unwrap_or_default();
        }
        self.override_server(&mut context.cluster);
        self.override_user(&mut context.user);
        Ok(context)
    }

    fn override_server(&self, cluster: &mut Cluster) {
        replace(&mut cluster.server, &self.server);
        replace(
            &mut cluster.insecure_skip_tls_verify,
            &self.insecure_skip_tls_verify,
        );
        if self.certificate_authority.is_some() {
            cluster
                .certificate_authority
                .clone_from(&self.certificate_authority);
            cluster.certificate_authority_data = None;
            // Whoever names an authority wants it checked, whatever the kubeconfig says.
            cluster.insecure_skip_tls_verify = self.insecure_skip_tls_verify;
        }
    }

    fn override_user(&self, user: &mut AuthInfo) {
        if self.token.is_some() || self.username.is_some() {
            user.token = self.token.clone().map(Into::into);
            user.username.clone_from(&self.username);
            user.password = self.password.clone().map(Into::into);
            user.token_file = None;
            user.auth_provider = None;
            user.exec = None;
        }
        if self.client_certificate.is_some() {
            user.client_certificate.clone_from(&self.client_certificate);
            user.client_certificate_data = None;
        }
        if self.client_key.is_some() {
            user.client_key.clone_from(&self.client_key);
            user.client_key_data = None;
        }
        replace(&mut user.impersonate, &self.as_user);
        replace(&mut user.impersonate_uid, &self.as_uid);
        if !self.as_group.is_empty() {
            user.impersonate_groups = Some(self.as_group.clone());
        }
    }
}

fn replace<T: Clone>(field: &mut Option<T>, flag: &Option<T>) {
    if flag.is_some() {
        field.clone_from(flag);
    }
}

/// `--kubeconfig`, else the files in `KUBECONFIG`, else `~/.kube/config`, else the Pod's ServiceAccount.
pub async fn load(program: &'static str, args: &KubeconfigArgs) -> anyhow::Result<Config> {
    let files = match &args.kubeconfig {
        Some(path) => vec![path.clone()],
        None => default_files(),
    };
    let unusable = |problem| anyhow!("the kubeconfig {problem}");
    let mut config = if files.is_empty() && args.server.is_none() {
        let mut config = Config::incluster()
            .map_err(|_| anyhow!("found no kubeconfig: set KUBECONFIG to one that exists"))?;
        args.override_user(&mut config.auth_info);
        read_token(&mut config.auth_info).map_err(unusable)?;
        config
    } else {
        let merged = files
            .iter()
            .try_fold(Kubeconfig::default(), |merged, file| {
                anyhow::Ok(merged.merge(read(file)?)?)
            })?;
        args.context(merged)
            .and_then(Context::into_config)
            .map_err(unusable)?
    };
    // Without `--as`, the group and UID to impersonate would be dropped, and the command would run with the caller's
    // own rights.
    let user = &config.auth_info;
    anyhow::ensure!(
        user.impersonate.is_some() || (args.as_group.is_empty() && args.as_uid.is_none()),
        "--as-group and --as-uid need --as"
    );
    offramp_kinds::api::close_silent_connections(&mut config);
    config.connect_timeout = Some(CONNECT_TIMEOUT);
    // kube would send a write again after a 504, and lose the server's message. `with_limits` retries what is safe.
    config.default_retry = false;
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
    let mut kubeconfig = Kubeconfig::read_from(file).map_err(|error| match error {
        KubeconfigError::ReadConfig(cause, _) => {
            anyhow!("cannot read the kubeconfig {}: {cause}", file.display())
        }
        // The parser's message quotes the file, which holds credentials.
        _ => anyhow!(
            "{} is not a valid kubeconfig; `kubectl config view` shows where",
            file.display()
        ),
    })?;
    // kubectl writes an empty `current-context` when none is set. In a merge that counts as unset, so that the next
    // file's is used.
    kubeconfig.current_context.take_if(|name| name.is_empty());
    Ok(kubeconfig)
}
