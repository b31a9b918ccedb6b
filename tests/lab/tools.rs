//! Where the lab's programs and offramp's own are.

use std::{env, path::PathBuf};

pub fn folder() -> PathBuf {
    let cache = || {
        env::var_os("XDG_CACHE_HOME")
            .map_or_else(|| env::home_dir().unwrap().join(".cache"), PathBuf::from)
    };
    env::var_os("OFFRAMP_TOOLS").map_or_else(|| cache().join("offramp/tools"), PathBuf::from)
}

pub fn tool(name: &str) -> PathBuf {
    let path = folder().join("bin").join(name);
    assert!(
        path.exists(),
        "{} is missing: run `make tools build`",
        path.display()
    );
    path
}

/// One of offramp's programs, from the same build as the running test.
pub fn program(name: &str) -> PathBuf {
    let this = env::current_exe().unwrap();
    let found = this
        .ancestors()
        .skip(1)
        .take(2)
        .map(|folder| folder.join(name))
        .find(|path| path.is_file());
    found.unwrap_or_else(|| {
        panic!("{name} is not built: run `make test`, or `cargo build --workspace` first")
    })
}

/// `kubectl offramp`.
pub fn cli() -> PathBuf {
    replaceable("OFFRAMP_CLI", program("kubectl-offramp"))
}

/// The root of the checkout that the test runs in. Checkouts share one target folder, so this program may have been
/// built in another. The path is therefore found at run time, and not compiled in.
pub fn repository() -> PathBuf {
    let here = env::current_dir().unwrap();
    let root = here
        .ancestors()
        .find(|folder| folder.join("deploy/chart").is_dir());
    root.expect("run this inside a checkout of offramp")
        .to_owned()
}

/// The path in the environment variable `variable`, or else `usual`. `make release-check` sets these variables, so that
/// the tests run against what it built from the committed tree.
pub fn replaceable(variable: &str, usual: PathBuf) -> PathBuf {
    env::var_os(variable).map_or(usual, PathBuf::from)
}
