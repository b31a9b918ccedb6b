//! Parses the kubeconfig in a Cluster's Secret.
//!
//! A kubeconfig can name programs to run and files to read. Whoever may write the Secret could use that to run a
//! program in this Pod, or to have its files sent to a server. So only embedded credentials are accepted.

use kube::{Config, config::Kubeconfig};
use offramp_kinds::kubeconfig::Context;

/// The error quotes no credential.
pub(crate) fn parse(bytes: &[u8]) -> Result<Config, String> {
    let text = std::str::from_utf8(bytes).map_err(|_| "is not text")?;
    let kubeconfig = Kubeconfig::from_yaml(text.trim_start_matches('\u{feff}'))
        .map_err(|_| "is not a kubeconfig")?;
    refuse_local_references(&kubeconfig)?;
    Context::choose(&kubeconfig, None)?.into_config()
}

fn refuse_local_references(kubeconfig: &Kubeconfig) -> Result<(), &'static str> {
    const LOCAL_FILE: &str = "names a local file, which is refused";
    for user in kubeconfig
        .auth_infos
        .iter()
        .filter_map(|named| named.auth_info.as_ref())
    {
        if user.exec.is_some() {
            return Err("names an exec plugin, which is refused");
        }
        if user.auth_provider.is_some() {
            return Err("names an auth provider, which is refused");
        }
        if user.token_file.is_some()
            || user.client_certificate.is_some()
            || user.client_key.is_some()
        {
            return Err(LOCAL_FILE);
        }
    }
    let mut clusters = kubeconfig
        .clusters
        .iter()
        .filter_map(|named| named.cluster.as_ref());
    if clusters.any(|cluster| cluster.certificate_authority.is_some()) {
        Err(LOCAL_FILE)
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kubeconfig(cluster: &str, user: &str) -> String {
        format!(
            "current-context: c\ncontexts:\n- {{name: c, context: {{cluster: k, user: u}}}}\n\
             clusters:\n- {{name: k, cluster: {{server: 'https://127.0.0.1:1', {cluster}}}}}\n\
             users:\n- {{name: u, user: {{{user}}}}}\n"
        )
    }

    #[test]
    fn programs_and_local_files_are_refused() {
        let cases = [
            (
                "",
                "exec: {command: 'false', apiVersion: client.authentication.k8s.io/v1}",
                "exec plugin",
            ),
            (
                "",
                "auth-provider: {name: gcp, config: {}}",
                "auth provider",
            ),
            ("", "tokenFile: token", "local file"),
            ("", "client-key: key.pem", "local file"),
            ("", "client-certificate: cert.pem", "local file"),
            ("certificate-authority: ca.pem", "token: t", "local file"),
        ];
        for (cluster, user, expected) in cases {
            let problem = parse(kubeconfig(cluster, user).as_bytes()).unwrap_err();
            assert!(problem.contains(expected), "{user}: {problem}");
        }
    }

    #[test]
    fn a_token_that_no_header_can_hold_is_refused_unquoted() {
        let problem = parse(kubeconfig("", r#"token: "secret\n""#).as_bytes()).unwrap_err();
        assert!(
            problem.contains("line break") && !problem.contains("secret"),
            "{problem}"
        );
    }

    #[test]
    fn crlf_and_a_byte_order_mark_are_read() {
        let text = format!(
            "\u{feff}{}",
            kubeconfig("", "token: t").replace('\n', "\r\n")
        );
        assert_eq!(
            parse(text.as_bytes()).unwrap().cluster_url.port_u16(),
            Some(1)
        );
    }
}
