//! The core on the host, with no kernel and no root: `sluis explain` and `sluis replay`.

pub mod explain;
pub mod replay;
pub mod simulation;
