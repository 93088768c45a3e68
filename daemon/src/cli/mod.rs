//! The `sluis` command.

mod arguments;
mod client;
mod doctor;
mod limit;
mod logging;
mod off;
mod top;

use std::{
    env,
    fmt::Display,
    io::{self, Write},
    path::{self, Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Result, ensure};
use clap::{CommandFactory, Parser};
use serde::Serialize;
use serde_json::{Value, json};

use self::arguments::{AddressOverride, ApplyArguments, Arguments, Command, ReplayArguments, RuleOverride, Term};
use crate::{
    api::{
        BadInput,
        apply::{Applied, ApplyRequest},
        controls::{BanList, ForgetRequest, UnbanRequest},
        explain::Explanation,
        flows::{FlowsReport, FlowsRequest},
        overrides::{OverrideRequest, OverridesChanged, Setting, UnsetRequest},
        status::Report,
        subscribers::{Statement, SubscriberReport, SubscriberRequest},
    },
    offline::{
        explain::explain,
        replay::{self, Replay},
    },
    policy::{self, Loaded},
    server::{self, Start},
    store::{Store, formats::Origin, state_dir::StateDir, user_files},
    sys::{interfaces, netlink::Netlink},
    units::print::{self, printable},
};

const EXIT_BAD_INPUT: u8 = 2;

#[tokio::main(flavor = "current_thread")]
pub async fn main() -> ExitCode {
    let Arguments { state_dir, data_dir, json, command } = Arguments::parse();
    logging::start();

    let output = Output { json };
    let command = command.unwrap_or(Command::Status { subscriber: None });
    let Err(error) = dispatch(&state_dir, data_dir.as_deref(), command, output).await else {
        return ExitCode::SUCCESS;
    };
    let bad_input = BadInput::of(&error);
    match bad_input.as_ref().and_then(|bad_input| bad_input.rendered.as_ref()) {
        Some(rendered) => {
            anstream::eprint!("{rendered}");
            if json {
                let _ = output.print(&json!({ "errors": error.to_string().lines().collect::<Vec<_>>() }));
            }
        }
        None => format!("error: {error:#}").lines().for_each(|line| eprintln!("{}", printable(line))),
    }
    if bad_input.is_some() { ExitCode::from(EXIT_BAD_INPUT) } else { ExitCode::FAILURE }
}

async fn dispatch(state_dir: &Path, data_dir: Option<&Path>, command: Command, output: Output) -> Result<()> {
    let state_dir = &StateDir::new(state_dir, data_dir)?;
    let add = async |setting, Term { duration }| {
        let request = OverrideRequest { overrides: vec![setting], duration };
        output.print_change(client::post(state_dir, "/v1/override", &request).await?)
    };
    match command {
        Command::Run { policy, force } => {
            let is_service = env::var_os("NOTIFY_SOCKET").is_some();
            server::run(state_dir, start(Some(policy), force, is_service)?).await
        }
        Command::Background => {
            let origin = Store::new(state_dir).load::<Origin>().filter(|_| state_dir.holds_limits());
            server::run(state_dir, start(origin.unwrap_or_default().path, false, true)?).await
        }
        Command::Limit(arguments) => output.print_change(limit::limit(state_dir, arguments).await?),
        Command::Check { policy } => output.print(&check(&policy)?),
        Command::Apply(ApplyArguments { policy, dry_run, force, confirm }) => {
            let request = ApplyRequest { path: policy.map(path::absolute).transpose()?, dry_run, force, confirm };
            let applied: Applied = client::post(state_dir, "/v1/apply", &request).await?;
            warn(&applied.warnings);
            output.print(&applied)
        }
        Command::Confirm => {
            let answer: Value = client::post(state_dir, "/v1/confirm", &()).await?;
            output.print_as(&answer, "the policy is confirmed")
        }
        Command::Status { subscriber: None } => output.print(&client::get::<Report>(state_dir, "/v1/status").await?),
        Command::Status { subscriber: Some(subscriber) } => output.print(
            &client::post::<SubscriberReport>(state_dir, "/v1/subscriber", &SubscriberRequest { subscriber }).await?,
        ),
        Command::Subscribers => output.print(&statement(state_dir).await?),
        Command::Top { subscriber } => top::Source { state_dir, subscriber }.watch(output.json).await,
        Command::Flows { rule, direction, count } => {
            let request = FlowsRequest { rule, direction, count: Some(count) };
            output.print(&client::post::<FlowsReport>(state_dir, "/v1/flows", &request).await?)
        }
        Command::Explain { policy: Some(path), question } => {
            output.print(&explain(&load_policy(&path)?.policy, &question)?)
        }
        Command::Explain { policy: None, question } => {
            output.print(&client::post::<Explanation>(state_dir, "/v1/explain", &question).await?)
        }
        Command::Replay(arguments) => output.print(&replay(arguments)?),
        Command::Set { rule, cir, direction, term } => add(Setting::Set { rule, cir, direction }, term).await,
        Command::Enable(RuleOverride { rule, term }) => add(Setting::Enable { rule }, term).await,
        Command::Disable(RuleOverride { rule, term }) => add(Setting::Disable { rule }, term).await,
        Command::Block(AddressOverride { address, term }) => add(Setting::Block { address }, term).await,
        Command::Allow(AddressOverride { address, term }) => add(Setting::Allow { address }, term).await,
        Command::Unset { target, all } => {
            output.print_change(client::post(state_dir, "/v1/unset", &UnsetRequest { target, all }).await?)
        }
        Command::Bans => output.print(&client::get::<BanList>(state_dir, "/v1/bans").await?),
        Command::Unban { key, all, rule } => {
            let lifted: BanList = client::post(state_dir, "/v1/unban", &UnbanRequest { key, all, rule }).await?;
            output.print_as(&lifted, format!("{} lifted", print::counted(lifted.bans.len(), "ban")))
        }
        Command::Forget { node } => {
            let answer: Value = client::post(state_dir, "/v1/forget", &ForgetRequest { node }).await?;
            output.print_as(&answer, "its share goes to the other nodes")
        }
        Command::Leave => {
            let answer: Value = client::post(state_dir, "/v1/leave", &()).await?;
            output.print_as(
                &answer,
                if answer["left"] == true { "this node has left" } else { "this node is in no cluster" },
            )
        }
        Command::Doctor => {
            let diagnosis = doctor::examine(state_dir).await?;
            output.print(&diagnosis)?;
            ensure!(diagnosis.is_usable, "sluis cannot run here as things are");
            Ok(())
        }
        Command::Schema => {
            let schema = policy::schema();
            output.print_as(&schema, format!("{schema:#}"))
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "sluis", &mut script);
            output.print(&String::from_utf8(script)?)
        }
        Command::Man { folder } => Ok(clap_mangen::generate_to(Arguments::command(), folder)?),
        Command::Off => output.print(&off::off(state_dir).await?),
    }
}

/// With no daemon, from what is saved and what is still pinned.
async fn statement(state_dir: &StateDir) -> Result<Statement> {
    let answer = client::get(state_dir, "/v1/subscribers").await;
    if answer.is_ok() || client::is_listening(state_dir).await {
        return answer;
    }
    server::saved_statement(&Store::new(state_dir))?.map_or(answer, Ok)
}

fn start(typed: Option<PathBuf>, force: bool, is_unattended: bool) -> Result<Start> {
    // Files are compared with the saved ones by their whole paths, but a mistake is shown under the path as typed.
    let path = typed.as_deref().map(path::absolute).transpose()?;
    let loaded = match path.as_deref().map(user_files::load_policy) {
        Some(Err(errors)) if !is_unattended => {
            let as_typed =
                typed.filter(|typed| typed.is_relative()).and_then(|typed| user_files::load_policy(&typed).err());
            return Err(as_typed.unwrap_or(errors).into());
        }
        loaded => loaded,
    };
    loaded.iter().flatten().for_each(|loaded| anstream::eprint!("{}", loaded.warnings.render()));
    Ok(Start { origin: Origin { path }, loaded, force, is_unattended })
}

fn replay(ReplayArguments { policy, capture, hook, mtu, plot }: ReplayArguments) -> Result<Replay> {
    let replay = replay::run(&load_policy(&policy)?.policy, &capture, &hook, mtu, plot.as_deref())?;
    warn(&replay.report.warnings);
    Ok(replay)
}

fn warn(warnings: &[String]) {
    warnings.iter().for_each(|warning| eprintln!("warning: {}", printable(warning)));
}

fn load_policy(path: &Path) -> Result<Loaded> {
    let loaded = user_files::load_policy(path)?;
    anstream::eprint!("{}", loaded.warnings.render());
    Ok(loaded)
}

fn check(path: &Path) -> Result<Report> {
    let Loaded { policy, warnings, .. } = load_policy(path)?;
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
        self.print_as(data, data)
    }

    fn print_change(self, change: OverridesChanged) -> Result<()> {
        warn(&change.warnings);
        self.print(&change)
    }

    fn print_as(self, data: &impl Serialize, words: impl Display) -> Result<()> {
        let text = if self.json { serde_json::to_string_pretty(data)? } else { words.to_string() };
        match writeln!(io::stdout(), "{}", text.trim_end()) {
            // As in `sluis status | head`.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            result => Ok(result?),
        }
    }
}
