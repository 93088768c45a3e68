//! One connection to one Redis server. The client library speaks over a socket that we have opened,
//! since the data path must know of it before its first packet.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, bail};
use redis::{ConnectionAddr, RedisConnectionInfo, aio::MultiplexedConnection};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, ServerName, pem::PemObject},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::UnixStream,
    task::JoinSet,
};
use tokio_rustls::TlsConnector;

use crate::{
    server::dialer::{Dialer, Exemption},
    store::user_files,
};

pub struct Connection {
    pub commands: MultiplexedConnection,
    /// Dropping it closes the socket.
    _driver: JoinSet<()>,
    _exemption: Option<Exemption>,
}

impl Connection {
    pub async fn open(
        dialer: &Dialer,
        address: &ConnectionAddr,
        login: &RedisConnectionInfo,
        ca_file: Option<&PathBuf>,
    ) -> Result<Self> {
        let (host, port) = match address {
            ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => (host, *port),
            ConnectionAddr::Unix(path) => {
                let stream = UnixStream::connect(path).await.map_err(|error| explain(path, error))?;
                return Self::over(stream, login, None).await;
            }
            _ => bail!("{address} is no address that sluis can connect to"),
        };
        let (stream, exemption) = dialer.connect((host.as_str(), port)).await?;
        stream.set_nodelay(true)?;
        if let ConnectionAddr::Tcp(..) = address {
            return Self::over(stream, login, Some(exemption)).await;
        }
        #[expect(
            deprecated,
            reason = "ring has no post-quantum key exchange, and the provider that has needs a large C build"
        )]
        let provider = rustls::crypto::ring::default_provider();
        let versions = ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
        let settings = versions.with_root_certificates(trusted(ca_file)?).with_no_client_auth();
        let stream =
            TlsConnector::from(Arc::new(settings)).connect(ServerName::try_from(host.clone())?, stream).await?;
        Self::over(stream, login, Some(exemption)).await
    }

    async fn over(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        login: &RedisConnectionInfo,
        exemption: Option<Exemption>,
    ) -> Result<Self> {
        let (commands, driver) = MultiplexedConnection::new_with_config(login, stream, Default::default()).await?;
        Ok(Self { commands, _driver: JoinSet::from_iter([driver]), _exemption: exemption })
    }
}

/// Those in the file, or else the system's.
pub fn trusted(ca_file: Option<&PathBuf>) -> Result<RootCertStore> {
    let read = |path: &PathBuf| {
        let trouble = || format!("cannot read the certificates in {}", path.display());
        let text = user_files::read(path).with_context(trouble)?;
        CertificateDer::pem_slice_iter(&text).collect::<Result<_, _>>().with_context(trouble)
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(ca_file.map_or_else(|| Ok(rustls_native_certs::load_native_certs().certs), read)?);
    Ok(roots)
}

/// The unit lacks CAP_DAC_OVERRIDE, so even root needs the socket's group.
fn explain(socket: &Path, error: io::Error) -> anyhow::Error {
    match user_files::group_id(socket) {
        Some(group_id) if error.kind() == io::ErrorKind::PermissionDenied => anyhow!(
            "the daemon may not use {}; run `systemctl edit sluis`, and put the line SupplementaryGroups={} under [Service]",
            socket.display(),
            group_id
        ),
        _ => error.into(),
    }
}
