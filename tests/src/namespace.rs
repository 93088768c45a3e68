//! Network namespaces without a name: the kernel removes one when its last user ends, however it ends.

use std::{
    ffi::OsStr,
    fs::{self, File},
    os::{
        fd::{AsFd, AsRawFd},
        unix::process::CommandExt,
    },
    panic,
    process::{self, Command},
    sync::Arc,
    thread,
};

use rustix::{
    process::{Signal, set_parent_process_death_signal},
    thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe},
};

use crate::process::Outcome;

#[derive(Clone)]
pub struct Namespace(Arc<File>);

impl Namespace {
    pub fn create() -> Self {
        let create = || {
            // SAFETY: only the network namespace is unshared, which no other thread relies on.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.expect("this needs root: run it with `cargo xtask`");
            File::open("/proc/thread-self/ns/net").unwrap()
        };
        let namespace = Self(Arc::new(thread::spawn(create).join().unwrap()));
        // No packet that a test did not ask for, and none held back.
        let quiet = [("accept_dad", "0"), ("router_solicitations", "0"), ("addr_gen_mode", "1")];
        // A new address is announced all the same, but then within milliseconds and not up to a second later.
        for (name, value) in quiet.into_iter().chain([("mldv2_unsolicited_report_interval", "1")]) {
            namespace.set_sysctl(&format!("net/ipv6/conf/default/{name}"), value);
        }
        namespace
    }

    /// Runs `work` on a thread inside. Sockets that it returns stay inside.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join()).unwrap_or_else(|cause| panic::resume_unwind(cause))
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let (mut command, namespace) = (Command::new(program), self.0.clone());
        let enter = move || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
            Ok(set_parent_process_death_signal(Some(Signal::TERM))?)
        };
        // SAFETY: the closure makes two system calls and allocates nothing.
        unsafe { command.pre_exec(enter) };
        command
    }

    /// Runs a command line whose words hold no blanks.
    pub fn try_run(&self, line: &str) -> Outcome {
        let mut words = line.split_whitespace();
        Outcome::of(self.command(words.next().unwrap()).args(words))
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        self.try_run(line).success()
    }

    /// Runs many `ip` commands, each without that word, in one process.
    #[track_caller]
    pub fn run_ip_batch(&self, lines: impl IntoIterator<Item = String>) {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, lines.into_iter().map(|line| line + "\n").collect::<String>()).unwrap();
        self.run(&format!("ip -batch {}", file.path().display()));
    }

    pub fn set_sysctl(&self, path: &str, value: &str) {
        self.enter(|| fs::write(format!("/proc/sys/{path}"), value)).unwrap();
    }

    /// What `ip ... netns` takes.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", process::id(), self.0.as_raw_fd())
    }

    pub fn ifindex(&self, interface: &str) -> u32 {
        self.try_run(&format!("ip -json link show dev {interface}")).json()[0]["ifindex"].as_u64().unwrap() as u32
    }
}
