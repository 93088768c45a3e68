//! Real Redis servers, and nodes that reach them over links of their own.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::net::UnixStream,
    path::PathBuf,
    thread,
    time::Duration,
};

use tempfile::TempDir;

use crate::{
    MBIT,
    daemon::{Instance, rule},
    namespace::Namespace,
    process::Process,
    topology::Network,
    udp::{self, Delivery, Flow},
    wait_until,
};

/// Where the servers of a [`Fleet`] listen.
pub const HUB_ADDRESS: &str = "10.9.0.1";

pub struct Redis {
    pub process: Process,
    folder: TempDir,
}

/// One connection to a server's Unix socket.
pub struct Client(BufReader<UnixStream>);

impl Redis {
    /// `settings` are lines of its configuration, which may also stand apart by `; `.
    pub fn start(namespace: &Namespace, settings: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let (configuration, socket) = (folder.path().join("redis.conf"), folder.path().join("redis.sock"));
        let common = format!("dir {}; unixsocket {}; protected-mode no", folder.path().display(), socket.display());
        std::fs::write(&configuration, format!("{common}; {settings}\n").replace("; ", "\n")).unwrap();
        let mode = settings.contains("sentinel monitor").then_some("--sentinel");
        let mut process = Process::spawn(namespace.command("redis-server").arg(configuration).args(mode));
        wait_until("Redis listens", || {
            assert!(!process.has_exited(), "Redis did not start:\n{}", process.output());
            UnixStream::connect(&socket).is_ok()
        });
        Self { process, folder }
    }

    pub fn socket(&self) -> PathBuf {
        self.folder.path().join("redis.sock")
    }

    pub fn client(&self) -> Client {
        Client(BufReader::new(UnixStream::connect(self.socket()).unwrap()))
    }

    /// A command whose words hold no blanks.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        self.client().call(&line.split(' ').collect::<Vec<_>>())
    }
}

impl Client {
    /// The items of an array stand on lines of their own.
    #[track_caller]
    pub fn call(&mut self, words: &[&str]) -> String {
        let encoded: String = words.iter().map(|word| format!("${}\r\n{word}\r\n", word.len())).collect();
        self.0.get_mut().write_all(format!("*{}\r\n{encoded}", words.len()).as_bytes()).unwrap();
        self.answer().unwrap()
    }

    fn answer(&mut self) -> io::Result<String> {
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        let (kind, rest) = line.trim_end().split_at(1);
        match (kind, rest.parse::<usize>()) {
            ("-", _) => Err(io::Error::other(rest.to_owned())),
            ("*", Ok(count)) => (0..count).map(|_| self.answer().map(|item| item + "\n")).collect(),
            ("$", Ok(length)) => {
                let mut bytes = vec![0; length + 2];
                self.0.read_exact(&mut bytes)?;
                Ok(String::from_utf8_lossy(&bytes[..length]).into_owned())
            }
            _ => Ok(rest.to_owned()),
        }
    }
}

/// Each node is the receiver of a veth pair, and has a second one to the hub.
pub struct Fleet {
    pub hub: Namespace,
    pub nodes: Vec<Network>,
}

impl Fleet {
    pub fn new(size: usize) -> Self {
        let fleet = Self { hub: Namespace::create(), nodes: (0..size).map(|_| Network::pair()).collect() };
        fleet.hub.run("ip link set lo up");
        fleet.hub.run(&format!("ip address add {HUB_ADDRESS}/32 dev lo"));
        for (number, node) in (1..).zip(fleet.nodes.iter().map(|network| &network.receiver.namespace)) {
            fleet.hub.run(&format!("ip link add node{number} up type veth peer name hub netns {}", node.path()));
            fleet.hub.run(&format!("ip address add 10.9.{number}.1/24 dev node{number}"));
            node.run("ip link set hub up");
            node.run(&format!("ip address add 10.9.{number}.2/24 dev hub"));
            node.run(&format!("ip route add {HUB_ADDRESS} via 10.9.{number}.1"));
        }
        fleet
    }

    /// On port 6379.
    pub fn start_redis(&self) -> Redis {
        Redis::start(&self.hub, "save ''")
    }

    /// A policy for the node `edge-N`, with one rule named `test`. Without `store` keys, it uses [`Fleet::start_redis`].
    pub fn policy(node: usize, keys: &str, store: &str) -> String {
        let store =
            if store.is_empty() { format!("redis = 'redis://{HUB_ADDRESS}'") } else { store.replace("; ", "\n") };
        format!("[cluster]\nnode = 'edge-{}'\n{store}\n{}", node + 1, rule("test", "rx0", "ingress", keys))
    }

    pub fn start_node(&self, node: usize, keys: &str, store: &str) -> Instance {
        Instance::running(&self.nodes[node].receiver.namespace, &Self::policy(node, keys, store))
    }

    /// Returns once every node knows of all, and holds a share.
    pub fn start_all(&self, keys: &str, store: &str) -> Vec<Instance> {
        let nodes: Vec<_> = (0..self.nodes.len()).map(|node| self.start_node(node, keys, store)).collect();
        wait_for_leases(&nodes);
        nodes
    }

    /// Node by node, what each of its flows delivers. A node offers each of its rates in turn, for `seconds`.
    pub fn offer<const N: usize>(
        &self,
        mbit: &[[u64; N]],
        seconds: f64,
        meanwhile: impl FnOnce(),
    ) -> Vec<[Delivery; N]> {
        let send = |(network, mbit): (_, &[u64; N])| {
            let flow = |turn: usize| Flow {
                delay: Duration::from_secs_f64(turn as f64 * seconds),
                ..Flow::new(5000 + turn as u16, mbit[turn] * MBIT, seconds)
            };
            udp::send(network, std::array::from_fn(flow))
        };
        thread::scope(|scope| {
            let running: Vec<_> = self.nodes.iter().zip(mbit).map(|node| scope.spawn(move || send(node))).collect();
            meanwhile();
            running.into_iter().map(|node| node.join().unwrap()).collect()
        })
    }

    /// The hub's packets to the node then vanish without a word.
    pub fn set_partitioned(&self, node: usize, is_partitioned: bool) {
        self.hub.run(&format!("ip route {} blackhole 10.9.{}.2", if is_partitioned { "add" } else { "del" }, node + 1));
    }
}

/// Until all are connected, none is silent, and nearly the whole rate is given out.
pub fn wait_for_leases(nodes: &[Instance]) {
    wait_until("the nodes hold their leases", || {
        let statuses: Vec<_> = nodes.iter().map(Instance::status).collect();
        let knows_all = |cluster: &serde_json::Value| {
            let members = cluster["members"].as_array().unwrap();
            cluster["connected"] == true
                && members.len() == nodes.len()
                && members.iter().all(|member| member["silent"] == false)
        };
        let given: f64 = statuses.iter().map(|status| status["throttles"][0]["share"].as_f64().unwrap()).sum();
        statuses.iter().all(|status| knows_all(&status["cluster"])) && given > 0.97
    });
}
