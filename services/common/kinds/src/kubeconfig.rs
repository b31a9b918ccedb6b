//! Turns a kubeconfig into a client's configuration, as kubectl reads it.
//!
//! kube's own loader refuses values that kubectl takes. One is `NO_PROXY`, which cannot be corrected before the loader
//! reads it. Each error completes "the kubeconfig ...", and quotes no credential.

use std::{env, fs, net::IpAddr};

use http::Uri;
use hyper_util::client::proxy::matcher::Matcher;
use kube::client::{ConfigExt, RustlsTlsError};
use kube::config::{AuthInfo, Cluster, ExecAuthCluster, Kubeconfig};
use kube::{Config, Error::RustlsTls};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use secrecy::ExposeSecret;

/// The chosen context's namespace, cluster and user.
#[derive(Default)]
pub struct Context {
    pub namespace: Option<String>,
    pub cluster: Cluster,
    pub user: AuthInfo,
}

impl Context {
    /// The context of that name, or else the current one. It may lack a user: the server may need no credentials.
    pub fn choose(kubeconfig: &Kubeconfig, name: Option<&String>) -> Result<Self, String> {
        let name = name
            .or(kubeconfig.current_context.as_ref())
            .ok_or("has no current context")?;
        let context = kubeconfig.contexts.iter().find(|it| it.name == *name);
        let context = context
            .and_then(|it| it.context.clone())
            .ok_or(format!("has no context {name:?}"))?;
        let cluster = kubeconfig
            .clusters
            .iter()
            .find(|it| it.name == context.cluster);
        let user = kubeconfig
            .auth_infos
            .iter()
            .find(|it| Some(&it.name) == context.user.as_ref());
        Ok(Self {
            namespace: context.namespace,
            cluster: cluster
                .and_then(|it| it.cluster.clone())
                .ok_or(format!("has no cluster {:?}", context.cluster))?,
            user: user.and_then(|it| it.auth_info.clone()).unwrap_or_default(),
        })
    }

    pub fn into_config(self) -> Result<Config, String> {
        let (mut cluster, mut user) = (self.cluster, self.user);
        let server = given(cluster.server.clone()).ok_or("names no server")?;
        let mut config = Config::new(url(&server).ok_or("has a server that is not a URL")?);
        // kubectl reaches such a server over plain HTTP, as for `kubectl proxy`, and sends it no credential.
        if !server.contains("://") {
            user = AuthInfo {
                impersonate: user.impersonate,
                impersonate_uid: user.impersonate_uid,
                impersonate_groups: user.impersonate_groups,
                ..AuthInfo::default()
            };
        }
        let key = user.client_key_data.as_ref().map(|it| it.expose_secret());
        user.client_key_data = unwrapped(key).map(Into::into);
        user.client_certificate_data = unwrapped(user.client_certificate_data.as_deref());
        for path in [
            &mut user.client_certificate,
            &mut user.client_key,
            &mut user.token_file,
            &mut cluster.certificate_authority,
        ] {
            // kube turns an empty path into the kubeconfig's folder.
            path.take_if(|path| path.is_empty() || path.ends_with('/'));
        }
        user.username = given(user.username);
        read_token(&mut user)?;

        let authority = &mut cluster.certificate_authority_data;
        *authority = unwrapped(authority.as_deref());
        // This conversion is kube's only public way to load the authority, from its data or its file.
        let loaded = ExecAuthCluster::try_from(&cluster)
            .map_err(|error| format!("is not usable: {error}"))?;
        if let Some(pem) = &loaded.certificate_authority_data {
            let authorities = CertificateDer::pem_slice_iter(pem).map(|it| Some(it.ok()?.to_vec()));
            let authorities = authorities.collect::<Option<_>>();
            config.root_cert = Some(authorities.ok_or("has an authority that is not PEM")?);
        }
        let proxy = given(cluster.proxy_url).or_else(|| proxy_of_environment(&config.cluster_url));
        if let Some(proxy) = proxy {
            let problem = "is to use a proxy, by proxy-url or HTTPS_PROXY, that is not a URL";
            config.proxy_url = Some(url(&proxy).ok_or(problem)?);
        }
        config.default_namespace = given(self.namespace).unwrap_or(config.default_namespace);
        config.tls_server_name = given(cluster.tls_server_name);
        config.accept_invalid_certs = cluster.insecure_skip_tls_verify == Some(true);
        config.disable_compression = cluster.disable_compression == Some(true);
        if let Some(exec) = user.exec.as_mut().filter(|exec| exec.provide_cluster_info) {
            exec.cluster = Some(loaded);
        }
        config.auth_info = user;
        check_client_certificate(&config)?;
        Ok(config)
    }
}

/// To kubectl, an empty value is no value.
fn given(value: Option<String>) -> Option<String> {
    value.filter(|value| !value.is_empty())
}

/// `base64` wraps its lines unless it is told not to.
fn unwrapped(base64: Option<&str>) -> Option<String> {
    given(base64.map(|text| text.replace(['\r', '\n'], "")))
}

fn url(text: &str) -> Option<Uri> {
    match text.contains("://") {
        true => text.parse().ok(),
        false => format!("http://{text}").parse().ok(),
    }
}

/// kube reads a token file again every minute, but does not trim it. So a file that ends in a newline is read here, once.
pub fn read_token(user: &mut AuthInfo) -> Result<(), String> {
    user.token.take_if(|token| token.expose_secret().is_empty());
    if let Some(path) = &user.token_file {
        match fs::read_to_string(path) {
            Ok(text) => user.token = (text.trim() != text).then(|| text.trim().into()),
            // kubectl prefers the file, and falls back on the token.
            Err(_) if user.token.is_some() => {}
            Err(error) => {
                return Err(format!(
                    "has a tokenFile {path} that cannot be read: {error}"
                ));
            }
        }
    }
    // kube would panic on it.
    let token = user.token.as_ref().map_or("", |it| it.expose_secret());
    if token.contains(char::is_control) {
        return Err("has a token with a line break or another control character".to_owned());
    }
    Ok(())
}

/// rustls takes fewer keys and certificates than kubectl, and its errors do not say so.
fn check_client_certificate(config: &Config) -> Result<(), &'static str> {
    let user = &config.auth_info;
    let has_one = user.client_certificate.is_some() || user.client_certificate_data.is_some();
    // Loading the certificate would run an exec plugin.
    if !has_one || user.exec.is_some() {
        return Ok(());
    }
    let Err(RustlsTls(RustlsTlsError::InvalidPrivateKey(error))) = config.rustls_client_config()
    else {
        return Ok(());
    };
    Err(match error {
        rustls::Error::InconsistentKeys(_) => {
            "has a client key that does not belong to its client certificate"
        }
        rustls::Error::InvalidCertificate(_) => {
            "has a client certificate that is garbled or not X.509 version 3. Issue it again, with an extension"
        }
        _ => {
            "has a client key that offramp cannot use, such as P-521. Use RSA of 2048 to 4096 bits, P-256, P-384 or Ed25519"
        }
    })
}

fn proxy_of_environment(server: &Uri) -> Option<String> {
    let variable = |name: &str| {
        given(env::var(name).ok()).or_else(|| given(env::var(name.to_lowercase()).ok()))
    };
    variable("HTTPS_PROXY")
        .filter(|_| !is_exempt(server, &variable("NO_PROXY").unwrap_or_default()))
}

/// Whether kubectl would reach `server` without the environment's proxy.
fn is_exempt(server: &Uri, no_proxy: &str) -> bool {
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    let port = format!(":{}", server.port_u16().unwrap_or(443));
    // hyper's list knows no ports and no stars.
    let entries = no_proxy.split(',').map(|entry| match entry.trim() {
        "*" => "*,0.0.0.0/0,::/0",
        entry => entry
            .trim_end_matches(&port)
            .trim_start_matches('*')
            .trim_matches(['[', ']']),
    });
    // To hyper, ".corp.com" covers corp.com itself too.
    let entries = entries.filter(|entry| entry.strip_prefix('.') != Some(host));
    let matcher = Matcher::builder()
        .all("http://proxy")
        .no(entries.collect::<Vec<_>>().join(","))
        .build();
    host == "localhost"
        || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
        || matcher.intercept(server).is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_spares_a_server_by_name_domain_port_or_network() {
        for (server, no_proxy, expected) in [
            ("api.corp.com", "", false),
            ("api.corp.com", "corp.com", true),
            ("api.corp.com", "other.com, .corp.com,", true),
            ("api.corp.com", "other.com,", false),
            ("api.corp.com", "*.corp.com", true),
            ("corp.com", ".corp.com,*.corp.com", false),
            ("api.megacorp.com", "corp.com", false),
            ("api.corp.com:6443", "corp.com:6443", true),
            ("api.corp.com:6443", "corp.com:443", false),
            ("10.1.2.3:6443", "10.0.0.0/8", true),
            ("10.1.2.3:6443", "10.1.2.3:6443", true),
            ("10.1.2.3:6443", "*", true),
            ("[fd00::1]:6443", "[fd00::1]:6443", true),
            ("127.0.0.1:6443", "", true),
        ] {
            assert_eq!(
                is_exempt(&url(server).unwrap(), no_proxy),
                expected,
                "{server} under {no_proxy:?}"
            );
        }
    }
}
