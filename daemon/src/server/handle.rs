//! How the tasks of the daemon change its state, one at a time.

use std::{
    os::fd::OwnedFd,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, ensure};
use tokio::sync::{Mutex, Notify, OwnedMutexGuard};

use super::supervisor::Supervisor;
use crate::sys::process::has_hung_up;

/// State that readers follow without its lock.
pub trait Publish {
    /// After each piece of work.
    fn publish(&self);
}

pub struct Handle<State = Supervisor> {
    /// `None` once the daemon is stopping, so that a late request cannot attach anything again.
    state: Arc<Mutex<Option<State>>>,
    /// The connection of the client that the work is for.
    client: Option<Arc<OwnedFd>>,
    pub stop: Arc<Notify>,
    pub panicked: Arc<Notify>,
}

impl<State> Clone for Handle<State> {
    fn clone(&self) -> Self {
        let Self { state, client, stop, panicked } = self;
        Self { state: state.clone(), client: client.clone(), stop: stop.clone(), panicked: panicked.clone() }
    }
}

impl<State: Publish + Send + 'static> Handle<State> {
    /// All work waits until the state has been put into the guard, and that has been dropped.
    pub async fn starting() -> (Self, OwnedMutexGuard<Option<State>>) {
        let handle = Self { state: Arc::default(), client: None, stop: Arc::default(), panicked: Arc::default() };
        let guard = handle.state.clone().lock_owned().await;
        (handle, guard)
    }

    pub fn for_client(&self, connection: OwnedFd) -> Self {
        Self { client: Some(Arc::new(connection)), ..self.clone() }
    }

    /// A client that has hung up has told its user that the request failed, so that must not happen later.
    pub fn ensure_client_waits(&self) -> Result<()> {
        let Some(connection) = &self.client else { return Ok(()) };
        ensure!(!has_hung_up(connection)?, "the client has given up");
        Ok(())
    }

    /// Runs `work` off the event loop, since it waits for the kernel.
    pub async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut State) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (mut guard, panicked) = (self.state.clone().lock_owned().await, self.panicked.clone());
        self.ensure_client_waits()?;
        let locked_work = move || {
            let state = guard.as_mut().context("the daemon is stopping")?;
            let work_and_publish = || {
                let outcome = work(state);
                state.publish();
                outcome
            };
            catch_unwind(AssertUnwindSafe(work_and_publish)).unwrap_or_else(|_| {
                // It may be half changed. The next daemon starts from what is in the kernel.
                *guard = None;
                panicked.notify_one();
                Err(anyhow!("the daemon has failed; restart it"))
            })
        };
        tokio::task::spawn_blocking(locked_work).await?
    }

    /// Waits for the work in hand. `None` after a panic.
    pub async fn take(&self) -> Option<State> {
        self.state.lock().await.take()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    impl Publish for u32 {
        fn publish(&self) {}
    }

    async fn counter() -> Handle<u32> {
        let (handle, mut guard) = Handle::starting().await;
        *guard = Some(0);
        handle
    }

    #[tokio::test]
    async fn a_panic_ends_the_daemon_and_does_not_hold_up_its_stop() {
        let handle = counter().await;
        assert!(handle.with::<()>(|_| panic!("a bug")).await.is_err());
        handle.panicked.notified().await;
        assert!(handle.with(|_| Ok(())).await.is_err());
        assert_eq!(handle.take().await, None);
    }

    #[tokio::test]
    async fn work_for_a_client_that_has_hung_up_is_not_done() {
        let (handle, (ours, theirs)) = (counter().await, UnixStream::pair().unwrap());
        let for_client = handle.for_client(ours.into());
        let count = |count: &mut u32| Ok(std::mem::replace(count, *count + 1));
        // Some clients close their half once they have sent the request.
        theirs.shutdown(std::net::Shutdown::Write).unwrap();
        for_client.with(count).await.unwrap();
        drop(theirs);
        assert!(for_client.with(count).await.is_err());
        assert_eq!(handle.take().await, Some(1));
    }
}
