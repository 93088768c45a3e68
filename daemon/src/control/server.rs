//! The daemon's end of the control socket.

use std::time::Duration;

use anyhow::{Context, Result};
use axum::{
    Json, Router,
    extract::State,
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use rustix::process::geteuid;
use tokio::net::{UnixListener, UnixStream};

use super::Refusal;
use crate::{
    daemon::{Handle, overrides::InterfaceLimit},
    problem::Problem,
    report::Report,
    state_dir::{StateDir, remove_if_present},
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// The caller holds the state folder's lock, so a socket that is there is a dead daemon's.
pub fn bind(state_dir: &StateDir) -> Result<UnixListener> {
    let path = state_dir.socket();
    remove_if_present(&path)?;
    UnixListener::bind(&path).with_context(|| format!("cannot listen on {}", path.display()))
}

pub async fn serve(listener: UnixListener, daemon: Handle) {
    let router = Router::new()
        .route("/v1/status", get(status))
        .route("/v1/limits", post(limit))
        .route("/v1/stop", post(stop))
        .with_state(daemon);
    loop {
        match listener.accept().await {
            Ok((stream, _)) if is_trusted(&stream) => {
                let mut server = http1::Builder::new();
                server.timer(TokioTimer::new()).header_read_timeout(REQUEST_TIMEOUT);
                tokio::spawn(server.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router.clone())));
            }
            Ok(_) => {}
            Err(error) => {
                log::warn!("cannot accept a client: {error}");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

/// The socket's mode says the same, but whoever owns the folder could change that.
fn is_trusted(stream: &UnixStream) -> bool {
    stream.peer_cred().is_ok_and(|peer| peer.uid() == 0 || peer.uid() == geteuid().as_raw())
}

struct Failure(anyhow::Error);

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = if self.0.is::<Problem>() { StatusCode::BAD_REQUEST } else { StatusCode::CONFLICT };
        (status, Json(Refusal { error: format!("{:#}", self.0) })).into_response()
    }
}

type Answer<T> = Result<Json<T>, Failure>;

async fn status(State(daemon): State<Handle>) -> Answer<Report> {
    Ok(Json(daemon.with(|supervisor| supervisor.status()).await?))
}

async fn limit(State(daemon): State<Handle>, Json(limits): Json<Vec<InterfaceLimit>>) -> Answer<Report> {
    Ok(Json(daemon.with(|supervisor| supervisor.limit(limits).and_then(|()| supervisor.status())).await?))
}

async fn stop(State(daemon): State<Handle>) -> Json<()> {
    daemon.stop.notify_one();
    Json(())
}
