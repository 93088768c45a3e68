//! The control API: HTTP and JSON on a Unix socket.

pub mod client;
pub mod server;

use serde::{Deserialize, Serialize};

/// The body of every answer that is not a success.
#[derive(Debug, Serialize, Deserialize)]
struct Refusal {
    error: String,
}
