//! Asks a service whether it is well.

use std::{io, os::fd::AsRawFd};

use anyhow::{Context, Result, ensure};
use hyper::{Request, header};
use hyper_util::rt::TokioIo;
use tokio::{
    net::{TcpSocket, TcpStream, lookup_host},
    time::timeout,
};

use crate::{policy::controls::Breaker, units::print};

/// An error says why it is not. The probe's packets leave with `priority`.
pub async fn probe(breaker: &Breaker, priority: u32) -> Result<(), String> {
    let ask = async {
        let stream = connect(&breaker.probe.address, priority).await?;
        match &breaker.probe.http_path {
            Some(path) => get(stream, &breaker.probe.address, path).await,
            None => Ok(()),
        }
    };
    let too_slow = |_| format!("no answer within {}", print::time(breaker.timeout.as_nanos() as u64));
    timeout(breaker.timeout, ask).await.map_err(too_slow)?.map_err(|error| format!("{error:#}"))
}

async fn connect(address: &str, priority: u32) -> Result<TcpStream> {
    let mut outcome = Err(io::ErrorKind::NotFound.into());
    for address in lookup_host(address).await.context("cannot find the host")? {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        // SAFETY: the pointer is to a live value of the size that is passed with it.
        let result = unsafe {
            libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PRIORITY, (&raw const priority).cast(), 4)
        };
        ensure!(result == 0, io::Error::last_os_error());
        outcome = socket.connect(address).await;
        if outcome.is_ok() {
            break;
        }
    }
    Ok(outcome?)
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
