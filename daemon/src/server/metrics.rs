//! The HTTP endpoint for Prometheus. It follows `[metrics]` across reloads, and can change nothing.

use std::{
    io::ErrorKind,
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

use super::{connections::Connections, view::Viewer};
use crate::report::prometheus;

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

    /// Fails if someone else has the port. An address that is not up yet may still come.
    pub fn check(&self, address: SocketAddr) -> Result<()> {
        let has_the_port = self.address().is_some_and(|bound| bound.port() == address.port());
        match TcpListener::bind(address) {
            Err(error) if error.kind() != ErrorKind::AddrNotAvailable && !has_the_port => {
                Err(error).with_context(|| cannot_serve(address))
            }
            _ => Ok(()),
        }
    }

    /// To be called again after a failure.
    pub fn listen_on(&self, address: Option<SocketAddr>) -> Result<()> {
        if address == self.address() {
            return Ok(());
        }
        // The old one may be in the way of the new.
        self.0.send_replace(None);
        let Some(address) = address else { return Ok(()) };
        let listener = TcpListener::bind(address).with_context(|| cannot_serve(address))?;
        listener.set_nonblocking(true)?;
        self.0.send_replace(Some(Arc::new(listener)));
        Ok(())
    }

    fn address(&self) -> Option<SocketAddr> {
        self.0.borrow().as_ref()?.local_addr().ok()
    }
}

fn cannot_serve(address: SocketAddr) -> String {
    format!("cannot serve metrics on {address}")
}

pub async fn serve(mut listeners: watch::Receiver<Listener>, viewer: Viewer) {
    let router = Router::new().route("/metrics", get(scrape)).with_state(Arc::new(Mutex::new(viewer)));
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
        connections.serve(listener.accept().await.map(|(stream, _)| (stream, ()))).await;
    }
}

/// One at a time, so that a crowd of scrapers cannot take many CPUs.
async fn scrape(State(viewer): State<Arc<Mutex<Viewer>>>) -> impl IntoResponse {
    let turn = viewer.lock_owned().await;
    let viewer = turn.clone();
    // The turn lasts as long as the work, even if the client hangs up.
    let text = viewer.read(move |view| view.status().map(|report| (prometheus::render(&report), turn).0));
    match text.await {
        Ok(text) => Ok(([(header::CONTENT_TYPE, prometheus::CONTENT_TYPE)], text)),
        Err(_) => Err(StatusCode::SERVICE_UNAVAILABLE),
    }
}
