//! A command in a real terminal, by way of tmux.

use std::process::Command;

use tempfile::TempDir;

use crate::{process::Outcome, wait_until};

/// It has a tmux server of its own, which ends with it.
pub struct Terminal(TempDir);

impl Terminal {
    /// Runs the program and the arguments of `command`.
    pub fn run(command: &Command, columns: u16, rows: u16) -> Self {
        let terminal = Self(TempDir::new().unwrap());
        let mut tmux = terminal.tmux(&format!("new-session -d -x {columns} -y {rows}"));
        Outcome::of(tmux.arg(command.get_program()).args(command.get_args())).success();
        terminal
    }

    fn tmux(&self, words: &str) -> Command {
        let mut tmux = Command::new("tmux");
        tmux.env("LANG", "C.UTF-8")
            .args(["-u", "-f", "/dev/null", "-S"])
            .arg(self.0.path().join("tmux"))
            .args(words.split(' '));
        tmux
    }

    /// Returns the screen.
    pub fn wait_for(&self, words: &str) -> String {
        let mut screen = String::new();
        wait_until(&format!("the screen shows {words:?}"), || {
            screen = Outcome::of(&mut self.tmux("capture-pane -p")).success();
            screen.contains(words)
        });
        screen
    }

    pub fn press(&self, key: &str) {
        Outcome::of(&mut self.tmux(&format!("send-keys {key}"))).success();
    }

    pub fn has_closed(&self) -> bool {
        Outcome::of(&mut self.tmux("has-session")).code != Some(0)
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.tmux("kill-server").output();
    }
}
