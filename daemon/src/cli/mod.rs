//! The `sluis` command.

mod arguments;
mod limit;
mod off;

use std::{
    fmt::Display,
    io::{self, Write},
    path::Path,
    process::ExitCode,
};

use anyhow::Result;
use clap::Parser;
use serde::Serialize;

use self::arguments::{Arguments, Command};
use crate::{
    control::client,
    daemon,
    kernel::{interfaces, netlink::Netlink},
    policy::{self, Loaded, Policy, diagnostics::Diagnostics},
    problem::{BadInput, Problem},
    report::Report,
    state_dir::StateDir,
    units::print::printable,
};

const EXIT_BAD_INPUT: u8 = 2;

#[tokio::main(flavor = "current_thread")]
pub async fn main() -> ExitCode {
    let Arguments { state_dir, json, command } = Arguments::parse();
    let filter = env_logger::Env::new().filter_or("SLUIS_LOG", "sluis=info");
    env_logger::Builder::from_env(filter).format_target(false).init();

    let output = Output { json };
    let Err(error) = dispatch(&state_dir, command.unwrap_or(Command::Status), output).await else {
        return ExitCode::SUCCESS;
    };
    if let Some(errors) = error.downcast_ref::<Diagnostics>() {
        anstream::eprint!("{}", errors.render());
        if json {
            let _ = output.print(&serde_json::json!({ "errors": errors.lines() }));
        }
        return ExitCode::from(EXIT_BAD_INPUT);
    }
    format!("error: {error:#}").lines().for_each(|line| eprintln!("{}", printable(line)));
    if error.is::<Problem>() || error.is::<BadInput>() { ExitCode::from(EXIT_BAD_INPUT) } else { ExitCode::FAILURE }
}

async fn dispatch(state_dir: &Path, command: Command, output: Output) -> Result<()> {
    let state_dir = &StateDir::new(state_dir)?;
    match command {
        Command::Run { policy } => daemon::run(state_dir, load_policy(&policy)?.policy).await,
        Command::Background => daemon::run(state_dir, Policy::default()).await,
        Command::Limit(arguments) => output.print(&limit::limit(state_dir, arguments).await?),
        Command::Check { policy } => output.print(&check(&policy)?),
        Command::Status => output.print(&client::get::<Report>(state_dir, "/v1/status").await?),
        Command::Off => output.print(&off::off(state_dir).await?),
    }
}

fn load_policy(path: &Path) -> Result<Loaded> {
    let loaded = policy::load(path)?;
    anstream::eprint!("{}", loaded.warnings.render());
    Ok(loaded)
}

fn check(path: &Path) -> Result<Report> {
    let Loaded { policy, warnings } = load_policy(path)?;
    // The default Bc depends on the MTU. A policy for another machine is checked at the standard one.
    let interfaces = Netlink::connect().and_then(|netlink| interfaces::list(&netlink)).unwrap_or_default();
    Ok(Report { warnings: warnings.lines(), ..Report::of_policy(&policy, &interfaces) })
}

#[derive(Clone, Copy)]
struct Output {
    json: bool,
}

impl Output {
    fn print(self, data: &(impl Serialize + Display)) -> Result<()> {
        let text = if self.json { serde_json::to_string_pretty(data)? } else { data.to_string() };
        match writeln!(io::stdout(), "{}", text.trim_end()) {
            // As in `sluis status | head`.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            result => Ok(result?),
        }
    }
}
