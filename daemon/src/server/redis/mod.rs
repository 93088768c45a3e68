//! Finds the Redis server that holds the cluster's keys, and runs the script there.

use std::{path::PathBuf, sync::LazyLock, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use redis::{ConnectionAddr, ConnectionInfo, IntoConnectionInfo, RedisConnectionInfo, Script, Value, cmd};
use tokio::time::timeout;

use crate::store::user_files;

mod connection;

use self::connection::{Connection, trusted};
use super::dialer::Dialer;
use crate::{
    control::cluster::protocol::{Reply, Request, SCRIPT},
    policy::controls::{Cluster, Topology},
    sys::system::random_number,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const ANSWER_TIMEOUT: Duration = Duration::from_millis(500);

pub struct RedisClient {
    pub cluster: Cluster,
    dialer: Dialer,
    connection: Option<Connection>,
}

impl RedisClient {
    pub fn new(cluster: Cluster) -> Self {
        Self::with_dialer(cluster, Dialer::default())
    }

    pub(super) fn with_dialer(cluster: Cluster, dialer: Dialer) -> Self {
        Self { cluster, dialer, connection: None }
    }

    /// Does nothing if there is a connection. After any failure there is none, so a new master is found.
    pub async fn connect(&mut self) -> Result<()> {
        if self.connection.is_none() {
            let connection = timeout(CONNECT_TIMEOUT, connect(&self.cluster, &self.dialer)).await;
            self.connection = Some(connection.map_err(|_| anyhow!("it does not answer"))??);
        }
        Ok(())
    }

    pub async fn exchange(&mut self, request: &Request) -> Result<Reply> {
        static EXCHANGE: LazyLock<Script> = LazyLock::new(|| Script::new(SCRIPT));
        let mut connection = self.connection.take().context("there is no connection")?;
        let mut call = EXCHANGE.prepare_invoke();
        call.key(&keys(&self.cluster.name)).arg(serde_json::to_string(request)?);
        let answer = call.invoke_async::<String>(&mut connection.commands);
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
    password(cluster)?;
    cluster.ca_file.as_ref().map_or(Ok(()), |path| trusted(Some(path)).map(drop))
}

/// Read anew for each connection, so that it can be changed.
fn password(cluster: &Cluster) -> Result<Option<String>> {
    let read = |path: &PathBuf| {
        let bytes =
            user_files::read(path).with_context(|| format!("cannot read the password in {}", path.display()))?;
        Ok(encoding_rs::UTF_8.decode(&bytes).0.trim_end_matches(['\r', '\n']).to_owned())
    };
    cluster.password_file.as_ref().map(read).transpose()
}

async fn connect(cluster: &Cluster, dialer: &Dialer) -> Result<Connection> {
    let mut servers: Vec<ConnectionInfo> =
        cluster.urls.iter().map(|url| url.0.as_str().into_connection_info()).collect::<Result<_, _>>()?;
    // One that is paused must not be the first to be asked every time.
    let turn = random_number()? as usize % servers.len();
    servers.rotate_left(turn);
    let mut outcome = Err(anyhow!("it has no address"));
    for server in &servers {
        outcome = connect_through(server, cluster, dialer).await;
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}

/// `server` is the one with the keys, or one that knows which that is.
async fn connect_through(server: &ConnectionInfo, cluster: &Cluster, dialer: &Dialer) -> Result<Connection> {
    let open = async |address: &ConnectionAddr, login: &RedisConnectionInfo| {
        Connection::open(dialer, address, login, cluster.ca_file.as_ref()).await
    };
    let reached_alike = |host: String, port: u16| match server.addr() {
        ConnectionAddr::TcpTls { .. } => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
        _ => ConnectionAddr::Tcp(host, port),
    };
    // With sentinels, the password in an address is theirs, and the master's unless a file gives another.
    let login = password(cluster)?.into_iter().fold(server.redis_settings().clone(), RedisConnectionInfo::set_password);
    match &cluster.topology {
        Topology::Single => open(server.addr(), &login).await,
        Topology::Sentinel(name) => {
            let mut sentinel = open(server.addr(), &server.redis_settings().clone().set_db(0)).await?;
            let master: Option<(String, u16)> =
                cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(name).query_async(&mut sentinel.commands).await?;
            let (host, port) = master.with_context(|| format!("the sentinel knows no master {name:?}"))?;
            let mut master = open(&reached_alike(host, port), &login).await?;
            let role: Vec<Value> = cmd("ROLE").query_async(&mut master.commands).await?;
            ensure!(role.first() == Some(&Value::BulkString(b"master".into())), "the sentinel's master is a replica");
            Ok(master)
        }
        Topology::Sharded => {
            let mut shard = open(server.addr(), &login).await?;
            let asked = cmd("EXISTS").arg(&keys(&cluster.name)[0]).exec_async(&mut shard.commands).await;
            let Some((holder, _slot)) = asked.as_ref().err().and_then(|error| error.redirect_node()) else {
                return Ok(asked.map(|()| shard)?);
            };
            let (host, port) = holder.rsplit_once(':').context("the shard names another without a port")?;
            // A shard that does not know its own address leaves the host out.
            let host = match (host.trim_matches(['[', ']']), server.addr()) {
                ("", ConnectionAddr::Tcp(host, _) | ConnectionAddr::TcpTls { host, .. }) => host,
                (host, _) => host,
            };
            open(&reached_alike(host.to_owned(), port.parse()?), &login).await
        }
    }
}
