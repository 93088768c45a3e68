//! `sluis limit`: hands a limit to the daemon, and starts one in the background if none runs.

use std::{
    env,
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, bail};

use super::{arguments::LimitArguments, client, off::stop_daemon};
use crate::{
    api::{
        Direction,
        overrides::{InterfaceLimit, OverrideRequest, OverridesChanged, Setting},
        status::Report,
    },
    store::state_dir::StateDir,
    sys::process::{require_privilege, start_in_own_session},
};

pub async fn limit(state_dir: &StateDir, arguments: LimitArguments) -> Result<OverridesChanged> {
    let LimitArguments { interface, ingress, egress, shape, term } = arguments;
    let mut request = OverrideRequest { overrides: Vec::new(), duration: term.duration };
    for (direction, cir) in [(Direction::Ingress, ingress), (Direction::Egress, egress)] {
        let Some(cir) = cir else { continue };
        let limit = InterfaceLimit { interface: interface.clone(), direction, cir, shape };
        limit.rule()?;
        request.overrides.push(Setting::Limit(limit));
    }
    let needs_daemon = !client::is_listening(state_dir).await;
    let had_limits = state_dir.holds_limits();
    if needs_daemon {
        require_privilege()?;
        start_daemon(state_dir).await?;
    }
    let answer = client::post(state_dir, "/v1/override", &request).await;
    if answer.is_err() && needs_daemon && !had_limits {
        stop_daemon(state_dir).await?;
    }
    answer
}

async fn start_daemon(state_dir: &StateDir) -> Result<()> {
    drop(state_dir.try_lock()?);
    let log = state_dir.create_log()?;
    let mut command = Command::new(env::current_exe()?);
    command.arg("--state-dir").arg(state_dir.path()).arg("--data-dir").arg(state_dir.data_dir());
    command.arg("background").current_dir("/");
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
    start_in_own_session(&mut command);
    let mut daemon = command.spawn().context("cannot start the daemon")?;
    while client::get::<Report>(state_dir, "/v1/status").await.is_err() {
        if daemon.try_wait()?.is_some() && !client::is_listening(state_dir).await {
            bail!("{}", state_dir.read_log()?.trim().trim_start_matches("error: "));
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok(())
}
