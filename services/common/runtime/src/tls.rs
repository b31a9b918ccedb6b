//! Accepting TLS connections with a certificate that may change on disk.

use std::{fmt, fs, io, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Context;
use futures::{Stream, StreamExt};
use parking_lot::Mutex;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::{ServerConfig, crypto::CryptoProvider, sign::CertifiedKey};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tonic::transport::server::TcpIncoming;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const HANDSHAKES_AT_ONCE: usize = 256;

pub(crate) fn acceptor(certificate: PathBuf, key: PathBuf) -> anyhow::Result<TlsAcceptor> {
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but kube and tonic use it already"
    )]
    let builder = ServerConfig::builder();
    let files = Files {
        certificate,
        key,
        crypto: builder.crypto_provider().clone(),
    };
    let last_good = Mutex::new(files.load()?);
    let mut config = builder
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(Reloading { files, last_good }));
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(Arc::new(config).into())
}

/// Handshakes run side by side, and one that fails only loses its own connection.
pub(crate) fn accept(
    connections: TcpIncoming,
    acceptor: TlsAcceptor,
) -> impl Stream<Item = io::Result<TlsStream<TcpStream>>> {
    let handshake = move |connection: io::Result<TcpStream>| {
        let acceptor = acceptor.clone();
        async move {
            tokio::time::timeout(HANDSHAKE_TIMEOUT, acceptor.accept(connection.ok()?))
                .await
                .ok()?
                .ok()
        }
    };
    connections
        .map(handshake)
        .buffer_unordered(HANDSHAKES_AT_ONCE)
        .filter_map(async |stream| stream.map(Ok))
}

struct Files {
    certificate: PathBuf,
    key: PathBuf,
    crypto: Arc<CryptoProvider>,
}

impl Files {
    fn load(&self) -> anyhow::Result<Arc<CertifiedKey>> {
        let read = |path: &PathBuf| {
            fs::read(path).with_context(|| format!("cannot read {}", path.display()))
        };
        let chain = CertificateDer::pem_slice_iter(&read(&self.certificate)?)
            .collect::<Result<Vec<_>, _>>();
        let chain = chain
            .ok()
            .with_context(|| format!("{} is not a PEM certificate", self.certificate.display()))?;
        let key = PrivateKeyDer::from_pem_slice(&read(&self.key)?).ok();
        let key =
            key.with_context(|| format!("{} is not a PEM private key", self.key.display()))?;
        let pair = CertifiedKey::from_der(chain, key, &self.crypto);
        Ok(Arc::new(pair.context(
            "the TLS certificate and key do not belong together",
        )?))
    }
}

/// Reads the certificate and key again for each handshake, and keeps the last good pair if that fails. Connections
/// are long-lived, so handshakes are too rare to need a cache.
struct Reloading {
    files: Files,
    last_good: Mutex<Arc<CertifiedKey>>,
}

impl ResolvesServerCert for Reloading {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let mut last_good = self.last_good.lock();
        match self.files.load() {
            Ok(pair) => *last_good = pair,
            Err(error) => tracing::warn!(
                error = format!("{error:#}"),
                "keeping the previous TLS certificate"
            ),
        }
        Some(last_good.clone())
    }
}

impl fmt::Debug for Reloading {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reloading")
            .field("certificate", &self.files.certificate)
            .finish_non_exhaustive()
    }
}
