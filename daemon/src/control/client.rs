//! A command's end of the control socket.

use std::{io::ErrorKind, time::Duration};

use anyhow::{Context, Result, anyhow};
use http_body_util::BodyExt;
use hyper::{Method, Request, StatusCode, header};
use hyper_util::rt::TokioIo;
use serde::{Serialize, de::DeserializeOwned};
use tokio::{net::UnixStream, time::timeout};

use crate::{problem::BadInput, state_dir::StateDir};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(120);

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
    let stream = connect(state_dir).await?;
    let request = Request::builder().method(method).uri(path).header(header::HOST, "sluis");
    let request = request.header(header::CONTENT_TYPE, "application/json").body(body)?;
    let exchange = async {
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let (head, body) = sender.send_request(request).await?.into_parts();
        hyper::Result::Ok((head.status, body.collect().await?.to_bytes()))
    };
    let answer = timeout(ANSWER_TIMEOUT, exchange).await.context("the daemon does not answer")?;
    let (status, body) = answer.context("the daemon hung up")?;
    if status.is_success() {
        return serde_json::from_slice(&body).context("the daemon's answer makes no sense; is it another version?");
    }
    let refusal: BadInput = serde_json::from_slice(&body).with_context(|| format!("the daemon answers {status}"))?;
    Err(if status == StatusCode::BAD_REQUEST { refusal.into() } else { anyhow!(refusal.error) })
}

async fn connect(state_dir: &StateDir) -> Result<UnixStream> {
    let folder = state_dir.path().display();
    UnixStream::connect(state_dir.socket()).await.map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied => anyhow!("only root may talk to the daemon on {folder}, so run this with sudo"),
        ErrorKind::NotFound | ErrorKind::ConnectionRefused if state_dir.pins().exists() => {
            anyhow!("the daemon on {folder} is down, but its limits hold; `sluis run POLICY` adopts them, `sluis off` removes them")
        }
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
            anyhow!("no daemon runs on {folder}; start one with `sluis run POLICY`")
        }
        _ => anyhow!("cannot reach the daemon on {folder}: {error}"),
    })
}
