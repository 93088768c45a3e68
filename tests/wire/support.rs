//! What several of the tests need.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
    path::Path,
};

use aya::maps::{Array, IterableMap, MapData};
use sluis::sys::{
    bpffs,
    hooks::{self, Hook, HookKind, Hooks},
    netlink::Netlink,
};
use sluis_core::packet::Direction;
use sluis_lab::{
    daemon::{Instance, rule},
    namespace::Namespace,
    process::Outcome,
    topology::{Host, Network},
};
use tempfile::TempDir;

/// The direction and the ingress hook of each place where sluis can sit.
pub const HOOKS: [(&str, &str); 4] =
    [("ingress", "tc"), ("egress", "tc"), ("ingress", "xdp"), ("ingress", "xdp-generic")];

/// Runs `rules`, each a name and its keys, at one of the [`HOOKS`].
pub fn start_on(network: &Network, (direction, hook): (&str, &str), rules: &[(&str, &str)]) -> Instance {
    let host = network.enforcer(direction);
    let rules: String = rules.iter().map(|(name, keys)| rule(name, host.interface, direction, keys)).collect();
    Instance::running(&host.namespace, &format!("{rules}[interface.{}]\nhook = {hook:?}", host.interface))
}

/// Everything about an interface that sluis might change.
pub fn configuration(namespace: &Namespace, interface: &str) -> String {
    let queries = [
        "qdisc show dev @",
        "class show dev @",
        "filter show dev @",
        "filter show dev @ ingress",
        "filter show dev @ egress",
    ];
    let tc = queries.map(|query| namespace.run(&format!("tc {}", query.replace('@', interface))));
    // HTB shows a packet counter among its settings.
    let is_not_counter = |pair: &&[&str]| pair[0] != "direct_packets_stat";
    let tc = tc.concat();
    let words: Vec<_> = tc.split(' ').collect();
    let settings: Vec<_> = words.windows(2).filter(is_not_counter).map(|pair| pair[1]).collect();
    format!("{}{}{:?}", namespace.run("ip -details link show"), settings.join(" "), tcx_programs(namespace, interface))
}

/// The ids of the TCX programs on ingress and on egress, in running order.
pub fn tcx_programs(namespace: &Namespace, interface: &str) -> [Vec<u32>; 2] {
    use aya::programs::{SchedClassifier, TcAttachType};
    let ids = |direction| {
        SchedClassifier::query_tcx(interface, direction)
            .map(|(_, found)| found.iter().map(|program| program.id()).collect())
    };
    namespace
        .enter(|| [TcAttachType::Ingress, TcAttachType::Egress].map(|direction| ids(direction).unwrap_or_default()))
}

/// Of BPF. `registers` are the destination, the source and then the offset, from the lowest bits up.
pub fn instruction(opcode: u64, registers: u64, immediate: u64) -> u64 {
    opcode | registers << 8 | immediate << 32
}

pub fn load_program(kind: u64, code: &[u64]) -> OwnedFd {
    const PROGRAM_LOAD: i32 = 5;
    let request = [kind | (code.len() as u64) << 32, code.as_ptr() as u64, c"GPL".as_ptr() as u64];
    // SAFETY: `request` is the start of a `bpf_attr`, and what it points to outlives the call.
    let descriptor = unsafe { libc::syscall(libc::SYS_bpf, PROGRAM_LOAD, request.as_ptr(), size_of_val(&request)) };
    assert!(descriptor >= 0, "{}", std::io::Error::last_os_error());
    // SAFETY: the kernel has just returned this descriptor, and nothing else owns it.
    unsafe { OwnedFd::from_raw_fd(descriptor as i32) }
}

/// Somebody else's TC program: it counts each packet and ends the chain with `TC_ACT_OK`.
pub struct ForeignProgram {
    descriptor: OwnedFd,
    counter: Array<MapData, u64>,
}

impl ForeignProgram {
    pub fn load() -> Self {
        let counter = Array::create(1, 0).unwrap();
        let code = [
            instruction(0x18, 0x21, counter.map().fd().as_fd().as_raw_fd() as u64), // r1 = &counter[0]
            0,
            instruction(0xb7, 0x02, 1), // r2 = 1
            instruction(0xdb, 0x21, 0), // lock *r1 += r2
            instruction(0xb7, 0x00, 0), // r0 = TC_ACT_OK
            instruction(0x95, 0x00, 0), // exit
        ];
        const SCHED_CLS: u64 = 3;
        Self { descriptor: load_program(SCHED_CLS, &code), counter }
    }

    /// Ahead of all others, on the kind of hook that sluis uses here.
    pub fn attach(&self, host: &Host, direction: &str) -> Attachment {
        self.attach_as(host, direction, host.namespace.enter(HookKind::for_tc))
    }

    pub fn attach_as(&self, host: &Host, direction: &str, kind: HookKind) -> Attachment {
        let direction = if direction == "ingress" { Direction::Ingress } else { Direction::Egress };
        let hook = Hook { ifindex: host.namespace.ifindex(host.interface), direction, kind };
        let attachment = Attachment {
            netlink: host.namespace.enter(Netlink::connect).unwrap(),
            pins: TempDir::new().unwrap(),
            hook,
        };
        bpffs::mount(attachment.pins.path()).unwrap();
        if kind == HookKind::Clsact {
            let _ = hooks::add_clsact(&attachment.netlink, hook.ifindex);
        }
        host.namespace.enter(|| attachment.hooks().attach(hook, self.descriptor.as_fd())).unwrap();
        attachment
    }

    pub fn packets_seen(&self) -> u64 {
        self.counter.get(&0, 0).unwrap()
    }
}

/// Dropping it detaches the program.
pub struct Attachment {
    netlink: Netlink,
    pins: TempDir,
    hook: Hook,
}

impl Attachment {
    fn hooks(&self) -> Hooks<'_> {
        Hooks { netlink: &self.netlink, pins: self.pins.path(), filter_handle: 2 }
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let _ = (self.hooks().detach(self.hook), bpffs::remove(self.pins.path()));
    }
}

/// Those that `status` shows, a line each.
pub fn faults(sluis: &Instance) -> String {
    sluis.status()["faults"].as_array().unwrap().iter().map(|fault| format!("{}\n", fault.as_str().unwrap())).collect()
}

/// Makes two tests of each function that takes the name of a shaper's back end.
macro_rules! on_both_backends {
    ($($test:ident $(and $other:ident)?),* $(,)?) => {$(
        mod $test {
            #[test]
            fn htb() {
                super::$test("htb");
            }

            #[test]
            #[ignore = "needs fq"]
            fn fq() {
                super::$test("fq");
            }

            $(
                #[test]
                fn $other() {
                    super::$test(stringify!($other));
                }
            )?
        }
    )*};
}
pub(crate) use on_both_backends;

/// A policy for one interface. `treatment` is `police`, or the back end that shapes. Each of `rules`
/// is a name and its keys.
pub fn policy(treatment: &str, interface: &str, direction: &str, rules: &[(&str, &str)]) -> String {
    let (exceed, shaper) = if treatment == "police" { ("drop", "auto") } else { ("shape", treatment) };
    let one = |(name, keys): &(&str, &str)| rule(name, interface, direction, &format!("exceed = {exceed:?}; {keys}"));
    format!("{}[interface.{interface}]\nshaper = {shaper:?}\n", rules.iter().map(one).collect::<String>())
}

/// The names in a folder, in order.
pub fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

pub const DIRECTIONS: [&str; 2] = ["egress", "ingress"];

/// In an abridged run, the treatments take turns.
pub fn directions_for(treatment: &str) -> impl Iterator<Item = &'static str> {
    sluis_lab::sampled(DIRECTIONS, usize::from(treatment != "htb"))
}

/// From 127.0.0.1:9641, once promtool has passed them.
pub fn checked_metrics(sluis: &Instance) -> String {
    let mut stream = sluis.namespace.enter(|| TcpStream::connect("127.0.0.1:9641")).unwrap();
    let mut text = String::new();
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").and_then(|()| stream.read_to_string(&mut text)).unwrap();
    let path = sluis.write("metrics", text.split_once("\r\n\r\n").unwrap().1);
    Outcome::of(sluis.namespace.command("promtool").args(["check", "metrics"]).stdin(fs::File::open(path).unwrap()))
        .success();
    text
}
