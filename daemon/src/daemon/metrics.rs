//! The HTTP endpoint for Prometheus. It follows `[metrics]` across reloads, and can change nothing.

use std::{
    net::{SocketAddr, TcpListener},
    sync::Arc,
};

use anyhow::{Context, Result};
use axum::{
    Router,
    extract::State,
    http::{StatusCode, header},
    response::IntoResponse,
    routing::get,
};
use tokio::sync::{Mutex, watch};

use super::Handle;
use crate::{control::connections::Connections, report::prometheus};

const MAX_CONNECTIONS: usize = 32;

/// `None` while metrics are off.
type Listener = Option<Arc<TcpListener>>;

pub struct Endpoint(watch::Sender<Listener>);

impl Endpoint {
    /// With what [`serve`] takes.
    pub fn new() -> (Self, watch::Receiver<Listener>) {
        let (sender, receiver) = watch::channel(None);
        (Self(sender), receiver)
    }

    /// Does the part that can fail, and changes nothing yet.
    pub fn prepare(&self, address: Option<SocketAddr>) -> Result<Listener> {
        let Some(address) = address else { return Ok(None) };
        let current =
            self.0.borrow().clone().filter(|listener| listener.local_addr().is_ok_and(|bound| bound == address));
        let bind = || {
            TcpListener::bind(address).and_then(|listener| listener.set_nonblocking(true).map(|()| Arc::new(listener)))
        };
        current.map_or_else(bind, Ok).map(Some).with_context(|| format!("cannot serve metrics on {address}"))
    }

    pub fn switch_to(&self, listener: Listener) {
        self.0.send_if_modified(|current| {
            let old = std::mem::replace(current, listener);
            old.as_ref().map(Arc::as_ptr) != current.as_ref().map(Arc::as_ptr)
        });
    }
}

pub async fn serve(mut listeners: watch::Receiver<Listener>, daemon: Handle) {
    let router = Router::new().route("/metrics", get(scrape)).with_state(Arc::new(Mutex::new(daemon)));
    loop {
        let listener = listeners.borrow_and_update().clone();
        tokio::select! {
            Err(error) = accept(listener, router.clone()) => {
                log::warn!("cannot serve metrics: {error}");
                let _ = listeners.changed().await;
            }
            outcome = listeners.changed() => if outcome.is_err() { return },
        }
    }
}

async fn accept(listener: Listener, router: Router) -> std::io::Result<()> {
    let Some(listener) = listener else { return Ok(()) };
    let listener = tokio::net::TcpListener::from_std(listener.try_clone()?)?;
    let mut connections = Connections::new(router, MAX_CONNECTIONS);
    loop {
        connections.serve(listener.accept().await.map(|(stream, _)| stream)).await;
    }
}

/// One at a time, so that a crowd of scrapers cannot keep the daemon from its work.
async fn scrape(State(daemon): State<Arc<Mutex<Handle>>>) -> impl IntoResponse {
    let turn = daemon.lock_owned().await;
    let daemon = turn.clone();
    // The turn lasts as long as the work, even if the client hangs up.
    let text = daemon.with(move |supervisor| supervisor.status().map(|report| (prometheus::render(&report), turn).0));
    match text.await {
        Ok(text) => Ok(([(header::CONTENT_TYPE, prometheus::CONTENT_TYPE)], text)),
        Err(_) => Err(StatusCode::SERVICE_UNAVAILABLE),
    }
}
