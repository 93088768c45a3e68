//! Asks a service whether it is well.

use anyhow::{Result, ensure};
use hyper::{Request, header};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpStream, time::timeout};

use super::dialer::Dialer;
use crate::{policy::controls::Breaker, units::print};

/// An error says why it is not.
pub async fn probe(breaker: &Breaker, dialer: &Dialer) -> Result<(), String> {
    let ask = async {
        let (stream, _exemption) = dialer.connect(&breaker.probe.address).await?;
        match &breaker.probe.http_path {
            Some(path) => get(stream, &breaker.probe.address, path).await,
            None => Ok(()),
        }
    };
    let too_slow = |_| format!("no answer within {}", print::time(breaker.timeout.as_nanos() as u64));
    timeout(breaker.timeout, ask).await.map_err(too_slow)?.map_err(|error| format!("{error:#}"))
}

async fn get(stream: TcpStream, host: &str, path: &str) -> Result<()> {
    let request = Request::get(path)
        .header(header::HOST, host)
        .header(header::USER_AGENT, "sluis")
        .header(header::CONNECTION, "close");
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    // It ends when the sender and the answer are dropped.
    tokio::spawn(connection);
    let status = sender.send_request(request.body(String::new())?).await?.status();
    ensure!(status.is_success() || status.is_redirection(), "the answer was {status}");
    Ok(())
}
