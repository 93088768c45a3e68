//! The connection to Redis.

use std::{fs, path::PathBuf, sync::LazyLock, time::Duration};

use anyhow::{Context, Result, anyhow};
use redis::{
    Client, ConnectionAddr, ConnectionInfo, IntoConnectionInfo, Script, TlsCertificates, TlsMode,
    aio::MultiplexedConnection,
    cluster::ClusterClientBuilder,
    cluster_async::ClusterConnection,
    sentinel::{SentinelClientBuilder, SentinelServerType},
};
use tokio::time::timeout;

use super::protocol::{Reply, Request};
use crate::{
    kernel::system::random_number,
    policy::controls::{Cluster, Topology},
};

pub const SCRIPT: &str = include_str!("exchange.lua");

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const ANSWER_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Store {
    pub cluster: Cluster,
    connection: Option<Connection>,
}

enum Connection {
    Single(MultiplexedConnection),
    Sharded(ClusterConnection),
}

impl Store {
    pub fn new(cluster: Cluster) -> Self {
        Self { cluster, connection: None }
    }

    /// Does nothing if there is a connection. After any failure there is none, so a new master is found.
    pub async fn connect(&mut self) -> Result<()> {
        if self.connection.is_none() {
            let connection = timeout(CONNECT_TIMEOUT, connect(&self.cluster)).await;
            self.connection = Some(connection.map_err(|_| anyhow!("it does not answer"))??);
        }
        Ok(())
    }

    pub async fn exchange(&mut self, request: &Request) -> Result<Reply> {
        static EXCHANGE: LazyLock<Script> = LazyLock::new(|| Script::new(SCRIPT));
        let mut connection = self.connection.take().context("there is no connection")?;
        let mut call = EXCHANGE.prepare_invoke();
        call.key(&keys(&self.cluster.name)).arg(serde_json::to_string(request)?);
        let answer = async {
            match &mut connection {
                Connection::Single(connection) => call.invoke_async::<String>(connection).await,
                Connection::Sharded(connection) => call.invoke_async(connection).await,
            }
        };
        let answer = timeout(ANSWER_TIMEOUT, answer).await.map_err(|_| anyhow!("it does not answer"))??;
        self.connection = Some(connection);
        serde_json::from_str(&answer).context("its answer makes no sense")
    }
}

/// The braces keep both in one slot of a Redis Cluster, and the number is that of the format.
pub fn keys(cluster_name: &str) -> [String; 2] {
    ["state", "deadlines"].map(|part| format!("sluis:1:{{{cluster_name}}}:{part}"))
}

pub fn check_files(cluster: &Cluster) -> Result<()> {
    password(cluster).and(certificates(cluster)).map(drop)
}

/// Read anew for each connection, so that it can be changed.
fn password(cluster: &Cluster) -> Result<Option<String>> {
    let read = |path: &PathBuf| {
        let bytes = fs::read(path).with_context(|| format!("cannot read the password in {}", path.display()))?;
        Ok(encoding_rs::UTF_8.decode(&bytes).0.trim_end_matches(['\r', '\n']).to_owned())
    };
    cluster.password_file.as_ref().map(read).transpose()
}

fn certificates(cluster: &Cluster) -> Result<Option<TlsCertificates>> {
    let read =
        |path: &PathBuf| fs::read(path).with_context(|| format!("cannot read the certificates in {}", path.display()));
    Ok(cluster
        .ca_file
        .as_ref()
        .map(read)
        .transpose()?
        .map(|pem| TlsCertificates { client_tls: None, root_cert: Some(pem) }))
}

async fn connect(cluster: &Cluster) -> Result<Connection> {
    let (password, certificates) = (password(cluster)?, certificates(cluster)?);
    let mut servers: Vec<ConnectionInfo> =
        cluster.urls.iter().map(|url| url.0.as_str().into_connection_info()).collect::<Result<_, _>>()?;
    let with_password = |server: &ConnectionInfo| match &password {
        Some(password) => server.clone().set_redis_settings(server.redis_settings().clone().set_password(password)),
        None => server.clone(),
    };
    let client = match (&cluster.topology, certificates) {
        (Topology::Single, None) => Client::open(with_password(&servers[0]))?,
        (Topology::Single, Some(certificates)) => Client::build_with_tls(with_password(&servers[0]), certificates)?,
        (Topology::Sentinel(master), certificates) => {
            // A paused sentinel must not be the first to be asked every time.
            let turn = random_number()? as usize % servers.len();
            servers.rotate_left(turn);
            find_master(master, &servers, password, certificates).await?
        }
        (Topology::Sharded, certificates) => {
            let builder = ClusterClientBuilder::new(servers.iter().map(with_password));
            let builder = certificates.into_iter().fold(builder, ClusterClientBuilder::certs);
            return Ok(Connection::Sharded(builder.build()?.get_async_connection().await?));
        }
    };
    Ok(Connection::Single(client.get_multiplexed_async_connection().await?))
}

/// The password in an address is that of the sentinels, and the master's unless a file gives another.
async fn find_master(
    name: &str,
    sentinels: &[ConnectionInfo],
    password: Option<String>,
    certificates: Option<TlsCertificates>,
) -> Result<Client> {
    let addresses = sentinels.iter().map(|sentinel| sentinel.addr().clone());
    let (mut builder, login) =
        (SentinelClientBuilder::new(addresses, name, SentinelServerType::Master)?, sentinels[0].redis_settings());
    if let Some(user) = login.username() {
        builder = builder.set_client_to_sentinel_username(user).set_client_to_redis_username(user);
    }
    builder = login.password().into_iter().fold(builder, SentinelClientBuilder::set_client_to_sentinel_password);
    builder = password
        .as_deref()
        .or(login.password())
        .into_iter()
        .fold(builder, SentinelClientBuilder::set_client_to_redis_password);
    if let ConnectionAddr::TcpTls { .. } = sentinels[0].addr() {
        builder =
            builder.set_client_to_sentinel_tls_mode(TlsMode::Secure).set_client_to_redis_tls_mode(TlsMode::Secure);
    }
    if let Some(certificates) = certificates {
        builder = builder
            .set_client_to_sentinel_certificates(certificates.clone())
            .set_client_to_redis_certificates(certificates);
    }
    Ok(builder.set_client_to_redis_db(login.db()).build()?.async_get_client().await?)
}
