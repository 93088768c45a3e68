//! `sluis limit`: hands a limit to the daemon, and starts one in the background if none runs.

use std::{
    env,
    fs::{self, File},
    os::unix::process::CommandExt,
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use sluis_core::tables::Direction;

use super::{arguments::LimitArguments, off::stop_daemon};
use crate::{
    control::client,
    daemon::overrides::InterfaceLimit,
    engine::require_interface,
    kernel::{interfaces, netlink::Netlink, system::require_privilege},
    policy::parse_interface,
    report::Report,
    state_dir::StateDir,
};

pub async fn limit(state_dir: &StateDir, arguments: LimitArguments) -> Result<Report> {
    let LimitArguments { interface, ingress, egress, shape } = arguments;
    let limit = |(direction, cir): (_, Option<String>)| {
        Some(InterfaceLimit { interface: interface.clone(), direction, cir: cir?, shape })
    };
    let limits: Vec<_> =
        [(Direction::Ingress, ingress), (Direction::Egress, egress)].into_iter().filter_map(limit).collect();
    let names = limits.iter().map(|limit| Ok(limit.rule()?.name)).collect::<Result<Vec<_>>>()?;

    let needs_daemon = !client::is_listening(state_dir).await;
    if needs_daemon {
        require_privilege()?;
        if !parse_interface(&interface)?.is_glob() {
            require_interface(&interface, &interfaces::list(&Netlink::connect()?)?)?;
        }
        start_daemon(state_dir).await?;
    }
    let answer = client::post::<Report>(state_dir, "/v1/limits", &limits).await;
    if answer.is_err() && needs_daemon {
        stop_daemon(state_dir).await?;
    }
    let mut rules = answer?.rules;
    rules.retain(|rule| names.contains(&rule.name));
    rules.iter_mut().for_each(|rule| (rule.counters, rule.live) = (None, None));
    Ok(Report { rules, ..Report::default() })
}

async fn start_daemon(state_dir: &StateDir) -> Result<()> {
    drop(state_dir.try_lock()?);
    let log = File::create(state_dir.log()).with_context(|| format!("cannot write {}", state_dir.log().display()))?;
    let mut command = Command::new(env::current_exe()?);
    command.arg("--state-dir").arg(state_dir.path()).arg("background").current_dir("/");
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
    // SAFETY: `setsid` is safe to call between fork and exec. It frees the daemon from our terminal.
    unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
    let mut daemon = command.spawn().context("cannot start the daemon")?;
    while client::get::<Report>(state_dir, "/v1/status").await.is_err() {
        if daemon.try_wait()?.is_some() && !client::is_listening(state_dir).await {
            bail!("{}", fs::read_to_string(state_dir.log())?.trim().trim_start_matches("error: "));
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok(())
}
