//! The daemon's end of the control socket. What only reads goes through a [`Viewer`], and the rest through a [`Handle`].

use std::os::fd::AsFd;

use anyhow::{Context, Result};
use axum::{
    Extension, Json, Router,
    body::Bytes,
    extract::{DefaultBodyLimit, FromRequest, Request},
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::net::{UnixListener, UnixStream};

use super::{
    bans,
    connections::Connections,
    flows,
    handle::Handle,
    peers, subscribers,
    supervisor::Supervisor,
    view::{View, Viewer},
};
use crate::{
    api::{
        BadInput,
        apply::{Applied, ApplyRequest},
        controls::{BanList, ForgetRequest, UnbanRequest},
        explain::{Explanation, Outcome, Question},
        flows::{FlowsReport, FlowsRequest},
        overrides::{OverrideRequest, OverridesChanged, UnsetRequest},
        subscribers::{SubscriberReport, SubscriberRequest},
    },
    offline::explain::explain,
    problem::Problem,
    store::state_dir::{StateDir, remove_if_present},
    sys::process::user_id,
};

const MAX_CONNECTIONS: usize = 128;
const MAX_REQUEST_BYTES: usize = 1 << 20;

/// The caller holds the state folder's lock, so a socket that is there is a dead daemon's.
pub fn bind(state_dir: &StateDir) -> Result<UnixListener> {
    let path = state_dir.socket();
    remove_if_present(&path)?;
    UnixListener::bind(&path).with_context(|| format!("cannot listen on {}", path.display()))
}

pub async fn serve(listener: UnixListener, daemon: Handle, viewer: Viewer) {
    let router = Router::new()
        .route("/v1/status", get(status))
        .route("/v1/flows", post(list_flows))
        .route("/v1/subscriber", post(subscriber))
        .route("/v1/subscribers", get(statement))
        .route("/v1/explain", post(explain_packet))
        .route("/v1/apply", post(apply))
        .route("/v1/confirm", post(confirm))
        .route("/v1/override", post(add_overrides))
        .route("/v1/unset", post(unset))
        .route("/v1/bans", get(list_bans))
        .route("/v1/unban", post(unban))
        .route("/v1/forget", post(forget))
        .route("/v1/leave", post(leave))
        .route("/v1/ping", get(async || Json(json!({}))))
        .route("/v1/stop", post(stop))
        .fallback(async || (StatusCode::NOT_FOUND, Json(json!({ "error": "there is no such path" }))))
        .layer(Extension(viewer))
        .layer(DefaultBodyLimit::max(MAX_REQUEST_BYTES));
    let mut connections = Connections::new(router, MAX_CONNECTIONS);
    loop {
        let accepted = listener.accept().await.map(|(stream, _)| stream);
        if accepted.as_ref().map_or(true, is_trusted) {
            let with_handle = |stream: UnixStream| {
                let connection = stream.as_fd().try_clone_to_owned()?;
                Ok((stream, daemon.for_client(connection)))
            };
            connections.serve(accepted.and_then(with_handle)).await;
        }
    }
}

/// The socket's mode says the same, but whoever owns the folder could change that.
fn is_trusted(stream: &UnixStream) -> bool {
    stream.peer_cred().is_ok_and(|peer| peer.uid() == 0 || peer.uid() == user_id())
}

struct Failure(anyhow::Error);

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        match BadInput::of(&self.0) {
            Some(refusal) => (StatusCode::BAD_REQUEST, Json(refusal)).into_response(),
            None => (StatusCode::CONFLICT, Json(json!({ "error": format!("{:#}", self.0) }))).into_response(),
        }
    }
}

/// A JSON body, whatever content type it claims: `curl -d` claims another.
struct Body<T>(T);

impl<T: DeserializeOwned> FromRequest<()> for Body<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, state: &()) -> Result<Self, Failure> {
        let refuse = |cause: String| Problem::new(cause, "send one JSON object of at most 1 MiB");
        let bytes = Bytes::from_request(request, state).await.map_err(|error| refuse(error.body_text()))?;
        Ok(Self(
            serde_json::from_slice(if bytes.is_empty() { b"{}" } else { &bytes })
                .map_err(|error| refuse(error.to_string()))?,
        ))
    }
}

type Answer<T> = Result<Json<T>, Failure>;

async fn status(Extension(viewer): Extension<Viewer>) -> Result<Response, Failure> {
    // Turning a long answer into JSON would hold the other clients up.
    Ok(viewer.read(|view| Ok(Json(view.status()?).into_response())).await?)
}

async fn statement(Extension(viewer): Extension<Viewer>) -> Result<Response, Failure> {
    Ok(viewer.read(|view| Ok(Json(subscribers::statement(&view.running)?).into_response())).await?)
}

async fn list_flows(Extension(viewer): Extension<Viewer>, Body(request): Body<FlowsRequest>) -> Answer<FlowsReport> {
    Ok(Json(viewer.read(|view| flows::report(&view.running, request)).await?))
}

async fn subscriber(
    Extension(viewer): Extension<Viewer>,
    Body(request): Body<SubscriberRequest>,
) -> Answer<SubscriberReport> {
    Ok(Json(viewer.read(move |view| subscribers::report(&view.running, &request.subscriber)).await?))
}

async fn list_bans(Extension(viewer): Extension<Viewer>) -> Answer<BanList> {
    Ok(Json(viewer.read(|view| bans::list(&view.running)).await?))
}

async fn explain_packet(Extension(viewer): Extension<Viewer>, Body(question): Body<Question>) -> Answer<Explanation> {
    let with_bans = move |view: &View| {
        let mut answer = explain(&view.running.policy, &question)?;
        let rule_and_key = answer.rule.as_ref().map(|rule| &rule.name).zip(answer.key.as_ref());
        if bans::list(&view.running)?.bans.iter().any(|ban| rule_and_key == Some((&ban.rule, &ban.key))) {
            answer.outcome = Outcome::Banned;
        }
        Ok(answer)
    };
    Ok(Json(viewer.read(with_bans).await?))
}

async fn apply(Extension(daemon): Extension<Handle>, Body(request): Body<ApplyRequest>) -> Answer<Applied> {
    Ok(Json(daemon.with(|supervisor| supervisor.apply(request)).await?))
}

async fn confirm(Extension(daemon): Extension<Handle>) -> Answer<Value> {
    daemon.with(Supervisor::confirm).await?;
    Ok(Json(json!({ "confirmed": true })))
}

async fn add_overrides(
    Extension(daemon): Extension<Handle>,
    Body(request): Body<OverrideRequest>,
) -> Answer<OverridesChanged> {
    Ok(Json(daemon.with(|supervisor| supervisor.add_overrides(request)).await?))
}

async fn unset(Extension(daemon): Extension<Handle>, Body(request): Body<UnsetRequest>) -> Answer<OverridesChanged> {
    Ok(Json(daemon.with(|supervisor| supervisor.unset(request)).await?))
}

async fn unban(Extension(daemon): Extension<Handle>, Body(request): Body<UnbanRequest>) -> Answer<BanList> {
    Ok(Json(daemon.with(|supervisor| supervisor.unban(request)).await?))
}

async fn forget(
    Extension(daemon): Extension<Handle>,
    Body(ForgetRequest { node }): Body<ForgetRequest>,
) -> Answer<Value> {
    daemon.with(move |supervisor| supervisor.controllers.lock().membership.forget(&node)).await?;
    Ok(Json(json!({ "forgotten": true })))
}

async fn leave(Extension(daemon): Extension<Handle>) -> Answer<Value> {
    Ok(Json(json!({ "left": peers::leave(&daemon).await? })))
}

async fn stop(Extension(daemon): Extension<Handle>) -> Answer<Value> {
    daemon.ensure_client_waits()?;
    daemon.stop.notify_one();
    Ok(Json(json!({ "stopping": true })))
}
