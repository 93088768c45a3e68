//! A command's end of the control socket.

use std::{fmt, io::ErrorKind, time::Duration};

use anyhow::{Context, Result, anyhow};
use http_body_util::BodyExt;
use hyper::{Method, Request, StatusCode, body::Bytes, header};
use hyper_util::rt::TokioIo;
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    net::UnixStream,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{api::BadInput, store::state_dir::StateDir};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(120);
/// A daemon answers a ping at once, however long its work takes.
const PING_INTERVAL: Duration = Duration::from_secs(1);
const PING_TIMEOUT: Duration = Duration::from_secs(6);

/// The daemon is there, and has fallen silent. It drops a request whose client has given up.
#[derive(Debug)]
pub struct Silence;

impl fmt::Display for Silence {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("the daemon does not answer; if a signal has stopped it, send it SIGCONT, and else restart it")
    }
}

impl std::error::Error for Silence {}

pub async fn get<T: DeserializeOwned>(state_dir: &StateDir, path: &str) -> Result<T> {
    call(state_dir, Method::GET, path, String::new()).await
}

pub async fn post<T: DeserializeOwned>(state_dir: &StateDir, path: &str, body: &impl Serialize) -> Result<T> {
    call(state_dir, Method::POST, path, serde_json::to_string(body)?).await
}

pub async fn is_listening(state_dir: &StateDir) -> bool {
    UnixStream::connect(state_dir.socket()).await.is_ok()
}

async fn call<T: DeserializeOwned>(state_dir: &StateDir, method: Method, path: &str, body: String) -> Result<T> {
    let (status, body) = tokio::select! {
        answer = timeout(ANSWER_TIMEOUT, exchange(state_dir, method, path, body)) => answer.map_err(|_| Silence)??,
        silence = wait_for_silence(state_dir) => return Err(silence.into()),
    };
    if status.is_success() {
        return serde_json::from_slice(&body).context("the daemon's answer makes no sense; is it another version?");
    }
    let refusal: BadInput = serde_json::from_slice(&body).with_context(|| format!("the daemon answers {status}"))?;
    Err(if status == StatusCode::BAD_REQUEST { refusal.into() } else { anyhow!(refusal.error) })
}

async fn wait_for_silence(state_dir: &StateDir) -> Silence {
    loop {
        sleep(PING_INTERVAL).await;
        if timeout(PING_TIMEOUT, exchange(state_dir, Method::GET, "/v1/ping", String::new())).await.is_err() {
            return Silence;
        }
    }
}

/// Dropping it hangs up.
async fn exchange(state_dir: &StateDir, method: Method, path: &str, body: String) -> Result<(StatusCode, Bytes)> {
    let stream = connect(state_dir).await?;
    let request = Request::builder().method(method).uri(path).header(header::HOST, "sluis");
    let request = request.header(header::CONTENT_TYPE, "application/json").body(body)?;
    let exchange = async {
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        let _driver = JoinSet::from_iter([connection]);
        let (head, body) = sender.send_request(request).await?.into_parts();
        hyper::Result::Ok((head.status, body.collect().await?.to_bytes()))
    };
    exchange.await.context("the daemon hung up")
}

async fn connect(state_dir: &StateDir) -> Result<UnixStream> {
    let folder = state_dir.path().display();
    UnixStream::connect(state_dir.socket()).await.map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied => anyhow!("only root may talk to the daemon on {folder}, so run this with sudo"),
        ErrorKind::NotFound | ErrorKind::ConnectionRefused if state_dir.holds_limits() => {
            anyhow!("the daemon on {folder} is down, but its limits hold; `sluis run POLICY` adopts them, `sluis off` removes them")
        }
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
            anyhow!("no daemon runs on {folder}; start one with `sluis run POLICY`")
        }
        _ => anyhow!("cannot reach the daemon on {folder}: {error}"),
    })
}
