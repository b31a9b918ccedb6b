//! Spreading attempts over the addresses behind one name, and following changes in DNS.
//!
//! Each address counts as one replica. Attempts go round-robin over those that have not failed lately. If all have
//! failed, the one whose failure is oldest is tried. Once addresses are known, they stay in use while DNS is slow or
//! failing. The CA file is read again with each DNS answer, and a new CA replaces every connection.

use std::{collections::BTreeSet, io, net::SocketAddr, path::PathBuf, time::Duration};

use tokio::{sync::Mutex, task::JoinHandle, time::Instant};
use tonic::Status;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Uri};

use crate::Failure;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const KEEPALIVE: Duration = Duration::from_secs(10);
/// How long a DNS answer is used, and how long a replica that failed is avoided.
const REFRESH: Duration = Duration::from_secs(5);
/// How long calls wait for a DNS answer while they have addresses to go on with.
const LONGEST_LOOKUP_WAIT: Duration = Duration::from_millis(250);

type Lookup = JoinHandle<io::Result<BTreeSet<SocketAddr>>>;

pub(super) struct Tls {
    pub ca_file: PathBuf,
    pub server_name: String,
}

/// A round-robin balancer. tonic's own is not used: it hangs when it has no endpoints, and keeps picking dead ones.
pub(super) struct Replicas {
    origin: Uri,
    authority: String,
    tls: Option<Tls>,
    /// Starts a DNS lookup. It is a field so that tests can replace it.
    resolve: fn(String) -> Lookup,
    pool: Mutex<Pool>,
}

#[derive(Default)]
struct Pool {
    replicas: Vec<Replica>,
    ca: Vec<u8>,
    refreshed: Option<Instant>,
    /// The lookup under way, and when it began.
    lookup: Option<(Lookup, Instant)>,
    turn: usize,
}

struct Replica {
    address: SocketAddr,
    channel: Channel,
    /// When it last failed.
    failed: Option<Instant>,
}

impl Replicas {
    pub(super) fn new(origin: Uri, authority: String, tls: Option<Tls>) -> Self {
        Self {
            origin,
            authority,
            tls,
            resolve: |authority| {
                tokio::spawn(async { Ok(tokio::net::lookup_host(authority).await?.collect()) })
            },
            pool: Mutex::default(),
        }
    }

    pub(super) async fn pick(&self) -> Result<(SocketAddr, Channel), Failure> {
        let mut pool = self.pool.lock().await;
        self.refresh(&mut pool).await?;
        pool.next()
            .ok_or_else(|| Status::unavailable("the name has no address").into())
    }

    /// A resolver that does not answer takes longer than most deadlines, and the addresses that are known
    /// may well still work. So a lookup runs as a task, which a call waits for only briefly.
    async fn refresh(&self, pool: &mut Pool) -> Result<(), Failure> {
        if pool.refreshed.is_some_and(|time| time.elapsed() < REFRESH) {
            return Ok(());
        }
        let (lookup, started) = pool
            .lookup
            .get_or_insert_with(|| ((self.resolve)(self.authority.clone()), Instant::now()));
        let answer = if pool.replicas.is_empty() {
            lookup.await
        } else {
            match tokio::time::timeout_at(*started + LONGEST_LOOKUP_WAIT, lookup).await {
                Ok(answer) => answer,
                Err(_) => return Ok(()),
            }
        };
        pool.lookup = None;
        match answer.unwrap_or_else(|error| Err(io::Error::other(error))) {
            Ok(addresses) => self.update(pool, addresses).await,
            Err(error) if pool.replicas.is_empty() => {
                Err(Status::unavailable(error.to_string()).into())
            }
            Err(_) => {
                pool.refreshed = Some(Instant::now());
                Ok(())
            }
        }
    }

    pub(super) async fn avoid(&self, address: SocketAddr) {
        let mut pool = self.pool.lock().await;
        for replica in pool
            .replicas
            .iter_mut()
            .filter(|replica| replica.address == address)
        {
            replica.failed = Some(Instant::now());
        }
    }

    /// Makes the pool match `addresses`. A replica that stays keeps its connection, unless the CA file has changed.
    async fn update(
        &self,
        pool: &mut Pool,
        addresses: BTreeSet<SocketAddr>,
    ) -> Result<(), Failure> {
        if let Some(tls) = &self.tls {
            let ca = super::connection::read(&tls.ca_file).await?;
            if ca != pool.ca {
                *pool = Pool {
                    ca,
                    ..Pool::default()
                };
            }
        }
        pool.replicas
            .retain(|replica| addresses.contains(&replica.address));
        for address in addresses {
            if pool
                .replicas
                .iter()
                .all(|replica| replica.address != address)
            {
                let channel = self.channel(address, &pool.ca).map_err(|error| {
                    Failure::invalid(format!(
                        "cannot set up a connection to {}: {error:?}",
                        self.authority
                    ))
                })?;
                pool.replicas.push(Replica {
                    address,
                    channel,
                    failed: None,
                });
            }
        }
        pool.refreshed = Some(Instant::now());
        Ok(())
    }

    fn channel(&self, address: SocketAddr, ca: &[u8]) -> Result<Channel, tonic::transport::Error> {
        let endpoint = match &self.tls {
            None => Endpoint::from_shared(format!("http://{address}"))?,
            Some(tls) => Endpoint::from_shared(format!("https://{address}"))?.tls_config(
                ClientTlsConfig::new()
                    .ca_certificate(Certificate::from_pem(ca))
                    .domain_name(&tls.server_name),
            )?,
        };
        let endpoint = endpoint
            .origin(self.origin.clone())
            .connect_timeout(CONNECT_TIMEOUT);
        Ok(endpoint.http2_keep_alive_interval(KEEPALIVE).connect_lazy())
    }
}

impl Pool {
    fn next(&mut self) -> Option<(SocketAddr, Channel)> {
        self.turn = self.turn.wrapping_add(1);
        let healthy: Vec<_> = self
            .replicas
            .iter()
            .filter(|replica| replica.failed.is_none_or(|time| time.elapsed() >= REFRESH))
            .collect();
        let replica = match healthy.len() {
            0 => self.replicas.iter().min_by_key(|replica| replica.failed)?,
            count => healthy[self.turn % count],
        };
        Some((replica.address, replica.channel.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(port: u16) -> SocketAddr {
        ([127, 0, 0, 1], port).into()
    }

    async fn resolve_to(replicas: &Replicas, ports: &[u16]) {
        let addresses = ports.iter().copied().map(address).collect();
        replicas
            .update(&mut *replicas.pool.lock().await, addresses)
            .await
            .unwrap();
    }

    async fn picked(replicas: &Replicas) -> Vec<u16> {
        let mut ports = Vec::new();
        for _ in 0..4 {
            ports.push(replicas.pool.lock().await.next().unwrap().0.port());
        }
        ports.sort_unstable();
        ports
    }

    #[tokio::test]
    async fn attempts_take_turns_avoid_a_failed_replica_and_follow_dns() {
        let replicas = Replicas::new(
            Uri::from_static("http://localhost:1"),
            "localhost:1".into(),
            None,
        );
        resolve_to(&replicas, &[1, 2]).await;
        assert_eq!(picked(&replicas).await, [1, 1, 2, 2]);
        replicas.avoid(address(1)).await;
        assert_eq!(picked(&replicas).await, [2, 2, 2, 2]);
        resolve_to(&replicas, &[3]).await;
        assert_eq!(picked(&replicas).await, [3, 3, 3, 3]);
    }

    #[tokio::test(start_paused = true)]
    async fn known_addresses_go_on_serving_while_dns_does_not_answer() {
        let mut replicas = Replicas::new(
            Uri::from_static("http://localhost:1"),
            "localhost:1".into(),
            None,
        );
        resolve_to(&replicas, &[1]).await;
        replicas.resolve = |_| {
            tokio::spawn(async {
                tokio::time::sleep(Duration::from_secs(30)).await;
                Ok([address(2)].into())
            })
        };
        let pick = async || {
            let picked = tokio::time::timeout(Duration::from_secs(1), replicas.pick()).await;
            picked.expect("the call waits for DNS").unwrap().0
        };
        for _ in 0..5 {
            tokio::time::sleep(REFRESH).await;
            assert_eq!(pick().await, address(1));
        }
        tokio::time::sleep(Duration::from_secs(30)).await;
        assert_eq!(pick().await, address(2));
    }
}
