//! Serves HTTP connections so that no client, however slow or broken, holds up another.

use std::{collections::VecDeque, io, time::Duration};

use axum::Router;
use hyper::{
    Request,
    body::Incoming,
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    task::AbortHandle,
};

const HEADER_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_HEADER_BYTES: usize = 16 << 10;

/// Dropping it closes them all.
pub struct Connections {
    router: Router,
    /// Oldest first.
    open: VecDeque<AbortHandle>,
    capacity: usize,
}

impl Connections {
    pub fn new(router: Router, capacity: usize) -> Self {
        Self { router, open: VecDeque::new(), capacity }
    }

    /// When full, the oldest connection makes room: making the newest wait would let idle ones lock everybody out.
    /// What comes with the stream is given to each of its requests, as an extension.
    pub async fn serve(
        &mut self,
        accepted: io::Result<(
            impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
            impl Clone + Send + Sync + 'static,
        )>,
    ) {
        let (stream, extension) = match accepted {
            Ok(accepted) => accepted,
            Err(error) => {
                log::warn!("cannot accept a client: {error}");
                return tokio::time::sleep(Duration::from_secs(1)).await;
            }
        };
        self.open.retain(|connection| !connection.is_finished());
        if self.open.len() >= self.capacity {
            self.open.pop_front().inspect(AbortHandle::abort);
        }
        let mut server = http1::Builder::new();
        server.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT).max_buf_size(MAX_HEADER_BYTES);
        let router = TowerToHyperService::new(self.router.clone());
        let service = service_fn(move |mut request: Request<Incoming>| {
            request.extensions_mut().insert(extension.clone());
            router.call(request)
        });
        let connection = server.serve_connection(TokioIo::new(stream), service);
        self.open.push_back(tokio::spawn(connection).abort_handle());
        tokio::task::yield_now().await;
    }
}

impl Drop for Connections {
    fn drop(&mut self) {
        self.open.iter().for_each(AbortHandle::abort);
    }
}
