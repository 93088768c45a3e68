//! An instance of sluis in a namespace, driven through its command line as a user would.

use std::{
    env, fs,
    io::{Read, Write},
    net::Ipv4Addr,
    os::unix::net::UnixStream,
    path::PathBuf,
    process::Command,
    thread,
};

use aya::maps::{Array, Map, MapData};
use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    namespace::Namespace,
    process::{Outcome, Process},
    topology::Network,
    wait_until,
};

/// Names the binary under test. Without it, that is the `sluis` that cargo built beside this program.
pub const BINARY_VARIABLE: &str = "SLUIS_LAB_BINARY";

pub fn binary() -> PathBuf {
    env::var_os(BINARY_VARIABLE).map(PathBuf::from).unwrap_or_else(|| {
        let program = env::current_exe().unwrap();
        let mut beside = program.ancestors().skip(1).take(2).map(|folder| folder.join("sluis"));
        beside.find(|path| path.is_file()).expect("the sluis binary is not built: run this with `cargo xtask`")
    })
}

/// One `[[rule]]`. `keys` are TOML lines, which may also stand apart by `; `.
pub fn rule(name: &str, interface: &str, direction: &str, keys: &str) -> String {
    format!(
        "[[rule]]\nname = {name:?}\ninterface = {interface:?}\ndirection = {direction:?}\n{}\n",
        keys.replace("; ", "\n")
    )
}

pub struct Instance {
    pub namespace: Namespace,
    /// For every command.
    pub variables: Vec<(&'static str, String)>,
    /// The words that go before `sluis run`, such as those of `setpriv`.
    pub wrapper: Vec<&'static str>,
    folder: TempDir,
    daemon: Option<Process>,
}

impl Instance {
    /// With no daemon yet.
    pub fn new(namespace: &Namespace) -> Self {
        let (variables, wrapper) = Default::default();
        Self { namespace: namespace.clone(), variables, wrapper, folder: TempDir::new().unwrap(), daemon: None }
    }

    /// Its daemons then take themselves to be started by systemd.
    pub fn as_service(mut self) -> Self {
        self.variables.push(("NOTIFY_SOCKET", self.folder.path().join("notify").display().to_string()));
        self
    }

    pub fn running(namespace: &Namespace, policy: &str) -> Self {
        let mut instance = Self::new(namespace);
        instance.start(policy);
        instance
    }

    /// Runs one rule, named `test`, on the traffic from the network's sender to its receiver.
    pub fn with_rule(network: &Network, direction: &str, keys: &str) -> Self {
        let host = network.enforcer(direction);
        Self::running(&host.namespace, &rule("test", host.interface, direction, keys))
    }

    /// As [`Instance::with_rule`], for a rule that shapes on `backend`.
    pub fn with_shaper(network: &Network, direction: &str, backend: &str, keys: &str) -> Self {
        let interface = network.enforcer(direction).interface;
        Self::with_rule(
            network,
            direction,
            &format!(r#"exceed = "shape"; {keys}; [interface.{interface}]; shaper = "{backend}""#),
        )
    }

    /// The ids of the programs behind the dispatchers.
    pub fn installed_programs(&self) -> Vec<u32> {
        let ids_in = |pin: &str| {
            let array = MapData::from_pin(self.state_dir().join("bpf").join(pin)).ok()?;
            Some(Array::<_, u32>::try_from(Map::Array(array)).unwrap().iter().flatten().collect::<Vec<_>>())
        };
        ["TC_PROGRAMS", "XDP_PROGRAMS"].into_iter().filter_map(ids_in).flatten().collect()
    }

    pub fn state_dir(&self) -> PathBuf {
        self.folder.path().join("state")
    }

    /// Returns the file's path.
    pub fn write(&self, name: &str, text: &str) -> String {
        let path = self.folder.path().join(name);
        fs::write(&path, text).unwrap();
        path.display().to_string()
    }

    pub fn command(&self, arguments: &str) -> Command {
        let wrapper = self.wrapper.iter().filter(|_| arguments.starts_with("run ")).map(PathBuf::from);
        let mut words = wrapper.chain([binary()]);
        let mut command = self.namespace.command(words.next().unwrap());
        command.args(words).envs(self.variables.clone());
        command.arg("--state-dir").arg(self.state_dir()).args(arguments.split_whitespace());
        command
    }

    pub fn sluis(&self, arguments: &str) -> Outcome {
        Outcome::of(&mut self.command(arguments))
    }

    /// Returns once the policy is in force.
    pub fn start(&mut self, policy: &str) {
        self.start_with(&format!("run {}", self.write("policy.toml", policy)));
    }

    pub fn start_with(&mut self, arguments: &str) {
        let mut daemon = Process::spawn(&mut self.command(arguments));
        wait_until("the policy is in force", || {
            assert!(!daemon.has_exited(), "the daemon did not start:\n{}", daemon.output());
            self.sluis("status").code == Some(0)
        });
        self.daemon = Some(daemon);
    }

    /// `options` are those of `sluis apply`.
    pub fn apply(&self, policy: &str, options: &str) -> Outcome {
        self.sluis(&format!("apply {} {options}", self.write("policy.toml", policy)))
    }

    /// For a start that is meant to fail.
    pub fn try_run(&self, policy: &str) -> Outcome {
        let mut daemon = Process::spawn(&mut self.command(&format!("run {}", self.write("other.toml", policy))));
        Outcome { code: daemon.wait().code(), stdout: String::new(), stderr: daemon.output() }
    }

    pub fn daemon(&mut self) -> &mut Process {
        self.daemon.as_mut().expect("no daemon was started")
    }

    /// Returns the daemon's exit code.
    pub fn stop_with(&mut self, signal: Signal) -> Option<i32> {
        self.daemon().signal(signal);
        self.daemon().wait().code()
    }

    /// Through the control socket. Returns the status code and the body.
    pub fn post(&self, path: &str, body: &str) -> (u16, String) {
        exchange(UnixStream::connect(self.state_dir().join("control.sock")).unwrap(), &format!("POST {path}"), body)
    }

    /// As [`Instance::post`], but it returns at once. The daemon drops the request if the connection closes first.
    pub fn send_request(&self, path: &str, body: &str) -> UnixStream {
        let mut stream = UnixStream::connect(self.state_dir().join("control.sock")).unwrap();
        write!(stream, "POST {path} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        stream
    }

    pub fn status(&self) -> Value {
        self.sluis("status --json").json()
    }

    pub fn rule(&self, name: &str) -> Value {
        let status = self.status();
        status["rules"].as_array().unwrap().iter().find(|rule| rule["name"] == name).expect("no such rule").clone()
    }
}

/// A counter of a rule or of the whole status, such as `conform`.
pub fn packets(status: &Value, counter: &str) -> u64 {
    status[counter]["packets"].as_u64().unwrap_or_else(|| panic!("no counter {counter} in {status}"))
}

/// The packets that a rule took and did not drop.
pub fn passed(rule: &Value) -> u64 {
    ["conform", "exceed", "violate"].map(|color| packets(rule, color)).iter().sum::<u64>() - packets(rule, "dropped")
}

pub fn bytes(status: &Value, counter: &str) -> u64 {
    status[counter]["bytes"].as_u64().unwrap_or_else(|| panic!("no counter {counter} in {status}"))
}

impl Drop for Instance {
    fn drop(&mut self) {
        if let Some(daemon) = self.daemon.take().filter(|_| thread::panicking()) {
            eprintln!("the daemon's log:\n{}", daemon.output());
        }
        let _ = self.command("off").output();
    }
}

/// One HTTP request. Returns the status code and the body.
pub fn exchange(mut stream: impl Read + Write, method_and_path: &str, body: &str) -> (u16, String) {
    let request = format!("{method_and_path} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    stream.write_all(request.as_bytes()).unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    (answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.to_owned())
}

/// The body of a request that blocks so many addresses, from 11.0.0.0 on and far apart.
pub fn blocks_request(count: u32) -> String {
    let block = |number| format!(r#"{{"kind":"block","address":"{}"}}"#, Ipv4Addr::from(0x0b00_0000 + number * 701));
    format!(r#"{{"overrides":[{}]}}"#, (0..count).map(block).collect::<Vec<_>>().join(","))
}
