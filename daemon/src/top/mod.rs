//! `sluis top`: asks the daemon once a second, and reads the keyboard.

mod view;

use std::{
    cell::RefCell,
    io::{self, IsTerminal, Write},
    thread,
    time::Duration,
};

use anyhow::Result;
use ratatui::{
    DefaultTerminal,
    crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers},
};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{Notify, mpsc},
    time::{Interval, MissedTickBehavior, interval},
};

use self::view::View;
use crate::{
    control::{FlowsRequest, client},
    problem::Problem,
    report::Report,
    state_dir::StateDir,
};

const FLOWS_ASKED: usize = 50;

fn each_second() -> Interval {
    let mut ticks = interval(Duration::from_secs(1));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}

/// One status a line, until nobody reads them.
pub async fn print_json_lines(state_dir: &StateDir) -> Result<()> {
    let mut ticks = each_second();
    loop {
        ticks.tick().await;
        let status: serde_json::Value = client::get(state_dir, "/v1/status").await?;
        if writeln!(io::stdout(), "{status}").is_err() {
            return Ok(());
        }
    }
}

pub async fn run(state_dir: &StateDir) -> Result<()> {
    if !io::stdout().is_terminal() {
        return Err(Problem::new("`top` needs a terminal", "use `sluis status`, or add --json").into());
    }
    let mut view = View::default();
    view.show(client::get::<Report>(state_dir, "/v1/status").await?);
    let (view, changed) = (RefCell::new(view), Notify::new());
    let mut terminate = signal(SignalKind::terminate())?;

    let mut terminal = ratatui::try_init()?;
    let outcome = tokio::select! {
        outcome = interact(&mut terminal, &view, &changed) => outcome,
        () = poll(state_dir, &view, &changed) => Ok(()),
        _ = terminate.recv() => Ok(()),
    };
    ratatui::restore();
    outcome
}

/// Goes on through a restart of the daemon.
async fn poll(state_dir: &StateDir, view: &RefCell<View>, changed: &Notify) {
    let mut ticks = each_second();
    loop {
        ticks.tick().await;
        match client::get(state_dir, "/v1/status").await {
            Ok(report) => view.borrow_mut().show(report),
            Err(error) => view.borrow_mut().failure = Some(error.to_string()),
        }
        changed.notify_one();
        let Some(rule) = view.borrow().selected().map(|rule| rule.name.clone()) else { continue };
        let flows = client::post(state_dir, "/v1/flows", &FlowsRequest { rule, count: Some(FLOWS_ASKED) }).await;
        view.borrow_mut().flows = flows.ok();
        changed.notify_one();
    }
}

async fn interact(terminal: &mut DefaultTerminal, view: &RefCell<View>, changed: &Notify) -> Result<()> {
    let (sender, mut events) = mpsc::unbounded_channel();
    thread::spawn(move || while event::read().is_ok_and(|event| sender.send(event).is_ok()) {});
    loop {
        terminal.draw(|frame| view.borrow_mut().draw(frame))?;
        let event = tokio::select! {
            () = changed.notified() => continue,
            event = events.recv() => event,
        };
        let Some(event) = event else { return Ok(()) };
        let Event::Key(KeyEvent { code, modifiers, .. }) = event else { continue };
        let mut view = view.borrow_mut();
        match code {
            KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
            KeyCode::Char('c') if modifiers.contains(KeyModifiers::CONTROL) => return Ok(()),
            KeyCode::Char('s') => view.by_rate = !view.by_rate,
            KeyCode::Up | KeyCode::Char('k') => view.move_selection(-1),
            KeyCode::Down | KeyCode::Char('j') => view.move_selection(1),
            KeyCode::PageUp => view.move_selection(-10),
            KeyCode::PageDown => view.move_selection(10),
            KeyCode::Home => view.move_selection(isize::MIN),
            KeyCode::End => view.move_selection(isize::MAX),
            _ => {}
        }
    }
}
