//! The daemon's own TCP connections, which [no rule takes](sluis_core::classify::own_flows) in either direction.

use std::{
    io,
    net::{IpAddr, SocketAddr, UdpSocket},
    sync::Arc,
    time::Duration,
};

use sluis_core::{
    classify::own_flows::{self, End},
    hash::Seeds,
    packet::Value128,
    word::Word,
};
use tokio::net::{TcpSocket, TcpStream, ToSocketAddrs, lookup_host};

use crate::sys::mapped::Mapped;

/// The last packets of a connection come after its socket is closed.
const CLOSING_TIME: Duration = Duration::from_millis(500);
/// Each try has another port, and so another slot.
const TRIES: usize = 16;

/// The default one is for where there is no data path.
#[derive(Clone, Default)]
pub struct Dialer(Option<(Arc<Mapped<Word>>, Seeds)>);

/// To be kept for as long as its connection.
pub struct Exemption(Option<(Arc<Mapped<Word>>, usize)>);

impl Dialer {
    pub fn new(table: Mapped<Word>, seeds: Seeds) -> Self {
        // Those of the daemon before.
        table.iter().for_each(|slot| slot.set(0));
        Self(Some((Arc::new(table), seeds)))
    }

    pub async fn connect(&self, address: impl ToSocketAddrs) -> io::Result<(TcpStream, Exemption)> {
        let cannot_find = |error: io::Error| io::Error::new(error.kind(), format!("cannot find the host: {error}"));
        let mut outcome = Err(io::ErrorKind::NotFound.into());
        for remote in lookup_host(address).await.map_err(cannot_find)? {
            outcome = self.connect_to(SocketAddr::new(remote.ip().to_canonical(), remote.port()), remote).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    /// The local address and port are settled first, so that the SYN is exempt too.
    async fn connect_to(&self, on_the_wire: SocketAddr, remote: SocketAddr) -> io::Result<(TcpStream, Exemption)> {
        // This sends nothing. It only asks which address the route has.
        let any: IpAddr = if remote.is_ipv4() { [0; 4].into() } else { [0u8; 16].into() };
        let mut local = UdpSocket::bind((any, 0)).and_then(|route| route.connect(remote).and(route.local_addr()))?;
        local.set_port(0);
        for _ in 0..TRIES {
            let socket = if remote.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.bind(local)?;
            if let Some(exemption) = self.exempt([socket.local_addr()?, on_the_wire]) {
                return Ok((socket.connect(remote).await?, exemption));
            }
        }
        Err(io::Error::other("the daemon has too many connections open"))
    }

    /// `None` if another connection has the slot.
    fn exempt(&self, ends: [SocketAddr; 2]) -> Option<Exemption> {
        let Some((table, seeds)) = &self.0 else { return Some(Exemption(None)) };
        let ends = ends.map(|end| End {
            address: match end.ip().to_canonical() {
                IpAddr::V4(address) => Value128::ipv4(address.into()),
                IpAddr::V6(address) => u128::from(address).into(),
            },
            port: end.port(),
        });
        let slot = own_flows::slot(ends) as usize;
        (table[slot].compare_and_swap(0, own_flows::fingerprint(seeds, ends)) == 0)
            .then(|| Exemption(Some((table.clone(), slot))))
    }
}

impl Drop for Exemption {
    fn drop(&mut self) {
        if let Some(((table, slot), runtime)) = self.0.take().zip(tokio::runtime::Handle::try_current().ok()) {
            runtime.spawn(async move {
                tokio::time::sleep(CLOSING_TIME).await;
                table[slot].set(0);
            });
        }
    }
}
