//! A TCP link that a test can cut or stall.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    Open,
    /// Connections are closed, as when a load balancer is gone.
    Cut,
    /// Connections stay, and nothing gets through, as when packets are dropped.
    Stalled,
}

pub struct Relay {
    pub port: u16,
    link: watch::Sender<Link>,
    connections: Arc<Mutex<Vec<Instant>>>,
    delivered: Arc<AtomicU64>,
    _task: AbortOnDropHandle<()>,
}

impl Relay {
    pub async fn to(target: u16) -> Self {
        Self::at((Ipv4Addr::LOCALHOST, 0), target).await
    }

    /// An address other than loopback exists only inside the namespaces of the tests with real Pods.
    pub(crate) async fn at(address: (Ipv4Addr, u16), target: u16) -> Self {
        let listener = TcpListener::bind(address).await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let (link, state) = watch::channel(Link::Open);
        let connections = Arc::new(Mutex::new(Vec::new()));
        let seen = connections.clone();
        let delivered = Arc::new(AtomicU64::new(0));
        let counted = delivered.clone();
        let task = tokio::spawn(async move {
            let mut open = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                seen.lock().push(Instant::now());
                while open.try_join_next().is_some() {}
                open.spawn(forward(client, target, state.clone(), counted.clone()));
            }
        });
        Self {
            port,
            link,
            connections,
            delivered,
            _task: AbortOnDropHandle::new(task),
        }
    }

    pub fn set(&self, link: Link) {
        self.link.send_replace(link);
    }

    /// How much the server has sent.
    pub fn bytes_delivered(&self) -> u64 {
        self.delivered.load(Ordering::Relaxed)
    }

    /// When each connection was made.
    pub fn connections(&self) -> Vec<Instant> {
        self.connections.lock().clone()
    }
}

async fn forward(
    mut client: TcpStream,
    target: u16,
    mut link: watch::Receiver<Link>,
    delivered: Arc<AtomicU64>,
) {
    let Ok(server) = TcpStream::connect((Ipv4Addr::LOCALHOST, target)).await else {
        return;
    };
    let _ = (client.set_nodelay(true), server.set_nodelay(true));
    let count = |bytes: &[u8]| {
        delivered.fetch_add(bytes.len() as u64, Ordering::Relaxed);
    };
    let mut server = tokio_util::io::InspectReader::new(server, count);
    let mut copying = std::pin::pin!(tokio::io::copy_bidirectional(&mut client, &mut server));
    loop {
        let state = *link.borrow_and_update();
        if state == Link::Cut {
            return;
        }
        tokio::select! {
            _ = &mut copying, if state == Link::Open => return,
            changed = link.changed() => if changed.is_err() { return },
        }
    }
}
