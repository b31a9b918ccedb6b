//! The flags of `kubectl drain`, and of kubectl itself, that offramp has no use for.
//!
//! Scripts pass them, so each is accepted. One that was meant to change something says what to use instead.

use offramp::Failure;

#[derive(clap::Args)]
pub(super) struct KubectlFlags {
    #[arg(long, hide = true, value_name = "BOOL")]
    disable_eviction: Option<bool>,
    #[arg(long, hide = true)]
    request_timeout: Option<String>,
    #[arg(long, hide = true, value_name = "BOOL")]
    match_server_version: Option<bool>,
    #[arg(long, hide = true, value_name = "BOOL")]
    warnings_as_errors: Option<bool>,
    #[arg(long, hide = true)]
    vmodule: Option<String>,
    #[arg(long, hide = true)]
    profile: Option<String>,
    #[arg(long, hide = true)]
    kuberc: Option<String>,

    // These only tune kubectl's own workings.
    #[arg(long = "chunk-size", hide = true)]
    _chunk_size: Option<u64>,
    #[arg(long = "cache-dir", hide = true)]
    _cache_dir: Option<String>,
    #[arg(long = "disable-compression", hide = true, value_name = "BOOL")]
    _disable_compression: Option<bool>,
    #[arg(long = "log-flush-frequency", hide = true)]
    _log_flush_frequency: Option<String>,
    #[arg(long = "profile-output", hide = true)]
    _profile_output: Option<String>,
}

impl KubectlFlags {
    /// Returns a note for each ignored flag that was meant to change something. `--disable-eviction` is an error
    /// instead: ignoring it would evict pods that the user asked to delete.
    pub(super) fn check(&self) -> Result<Vec<&'static str>, Failure> {
        if self.disable_eviction == Some(true) {
            let failure = Failure::invalid(
                "--disable-eviction is not supported: offramp always asks for an eviction first",
            );
            return Err(failure.with_remedy(
                "Pass --override-pdbs-after=5m to delete, in time for that deadline, the pods that a budget still holds. \
                 If a webhook denies the eviction, use kubectl delete pod.",
            ));
        }
        let notes = [
            (
                self.request_timeout.is_some(),
                "--request-timeout is ignored: a read gets 15s and a write 38s. --timeout limits the whole drain.",
            ),
            (
                self.match_server_version == Some(true),
                "--match-server-version is ignored. kubectl version shows the server's version.",
            ),
            (
                self.warnings_as_errors == Some(true),
                "--warnings-as-errors is ignored. --dry-run=server shows what the server would refuse.",
            ),
            (
                self.vmodule.is_some(),
                "--vmodule is ignored. -v=6 shows each request.",
            ),
            (
                self.profile.is_some(),
                "--profile is ignored. -v=6 shows how long each request takes.",
            ),
            (
                self.kuberc.is_some(),
                "--kuberc is ignored. Pass the flags that it sets.",
            ),
        ];
        Ok(notes
            .into_iter()
            .filter_map(|(applies, note)| applies.then_some(note))
            .collect())
    }
}
