//! `sluis top`: asks the daemon once a second, and reads the keyboard.

mod lines;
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
use serde::de::DeserializeOwned;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{Notify, mpsc},
    time::{Interval, MissedTickBehavior, interval},
};

use self::{lines::Sample, view::Screen};
use super::client;
use crate::{
    api::{
        status::Report,
        subscribers::{SubscriberReport, SubscriberRequest},
    },
    problem::Problem,
    store::state_dir::StateDir,
};

/// What is watched: the whole policy, or one subscriber.
pub struct Source<'a> {
    pub state_dir: &'a StateDir,
    pub subscriber: Option<String>,
}

fn each_second() -> Interval {
    let mut ticks = interval(Duration::from_secs(1));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}

impl Source<'_> {
    pub async fn watch(self, as_json: bool) -> Result<()> {
        if as_json {
            return self.print_json_lines().await;
        }
        if !io::stdout().is_terminal() {
            return Err(Problem::new("`top` needs a terminal", "use `sluis status`, or add --json").into());
        }
        let mut view = Screen::default();
        view.show(self.sample().await?);
        let (view, changed) = (RefCell::new(view), Notify::new());
        let mut terminate = signal(SignalKind::terminate())?;

        let mut terminal = ratatui::try_init()?;
        let outcome = tokio::select! {
            outcome = interact(&mut terminal, &view, &changed) => outcome,
            () = self.poll(&view, &changed) => Ok(()),
            _ = terminate.recv() => Ok(()),
        };
        ratatui::restore();
        outcome
    }

    async fn ask<T: DeserializeOwned>(&self) -> Result<T> {
        match self.subscriber.clone() {
            Some(subscriber) => client::post(self.state_dir, "/v1/subscriber", &SubscriberRequest { subscriber }).await,
            None => client::get(self.state_dir, "/v1/status").await,
        }
    }

    async fn sample(&self) -> Result<Sample> {
        Ok(if self.subscriber.is_some() {
            self.ask::<SubscriberReport>().await?.into()
        } else {
            self.ask::<Report>().await?.into()
        })
    }

    /// One status a line, until nobody reads them.
    async fn print_json_lines(&self) -> Result<()> {
        let mut ticks = each_second();
        loop {
            ticks.tick().await;
            let status: serde_json::Value = self.ask().await?;
            if writeln!(io::stdout(), "{status}").is_err() {
                return Ok(());
            }
        }
    }

    /// Goes on through a restart of the daemon.
    async fn poll(&self, view: &RefCell<Screen>, changed: &Notify) {
        let mut ticks = each_second();
        loop {
            ticks.tick().await;
            match self.sample().await {
                Ok(sample) => view.borrow_mut().show(sample),
                Err(error) => view.borrow_mut().failure = Some(error.to_string()),
            }
            changed.notify_one();
            let wanted = view.borrow().selected().and_then(|line| Some((line.title.clone(), line.flows.clone()?)));
            let Some((title, request)) = wanted else { continue };
            let flows = client::post(self.state_dir, "/v1/flows", &request).await;
            view.borrow_mut().flows = flows.ok().map(|flows| (title, flows));
            changed.notify_one();
        }
    }
}

async fn interact(terminal: &mut DefaultTerminal, view: &RefCell<Screen>, changed: &Notify) -> Result<()> {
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
