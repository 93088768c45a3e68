//! Two hosts on a veth pair, or with a router between them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::{namespace::Namespace, process::Outcome};

#[derive(Clone)]
pub struct Host {
    pub namespace: Namespace,
    pub interface: &'static str,
    pub ipv4: IpAddr,
    pub ipv6: IpAddr,
    pub mac: [u8; 6],
}

impl Host {
    fn new(namespace: &Namespace, interface: &'static str, subnet: u8, number: u8) -> Self {
        Self {
            namespace: namespace.clone(),
            interface,
            ipv4: Ipv4Addr::new(10, 0, subnet, number).into(),
            ipv6: Ipv6Addr::new(0xfd00, subnet.into(), 0, 0, 0, 0, 0, number.into()).into(),
            mac: [2, 0, 0, 0, subnet, number],
        }
    }

    fn mac_text(&self) -> String {
        self.mac.map(|byte| format!("{byte:02x}")).join(":")
    }

    /// A veth hands each packet to the CPU that sent it, so two CPUs can swap packets. A network
    /// card keeps a flow on one CPU, and after this so does the veth.
    pub fn receive_in_order(&self) {
        let script =
            format!("mount -t sysfs sysfs /sys && echo 1 >/sys/class/net/{}/queues/rx-0/rps_cpus", self.interface);
        Outcome::of(self.namespace.command("unshare").args(["--mount", "sh", "-c", &script])).success();
    }

    /// Joins two hosts with a new veth pair. Each knows the other's MAC address from the start.
    pub fn connect(&self, peer: &Self, options: &str) {
        let (name, peer_name, peer_path) = (self.interface, peer.interface, peer.namespace.path());
        self.namespace
            .run(&format!("ip link add {name} {options} type veth peer name {peer_name} {options} netns {peer_path}"));
        for (host, other) in [(self, peer), (peer, self)] {
            let Self { namespace, interface, ipv4, ipv6, .. } = host;
            let batch = format!(
                "link set {interface} address {} up\nlink set lo up\n\
                 address add {ipv4}/24 dev {interface}\naddress add {ipv6}/64 dev {interface} nodad\n\
                 neighbour add {} lladdr {mac} dev {interface}\nneighbour add {} lladdr {mac} dev {interface}\n",
                host.mac_text(),
                other.ipv4,
                other.ipv6,
                mac = other.mac_text(),
            );
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, batch).unwrap();
            namespace.run(&format!("ip -batch {}", file.path().display()));
        }
        // The kernel starts an interface's queues a moment after the carrier comes up.
        for host in [self, peer] {
            let show = format!("ip link show {}", host.interface);
            crate::wait_until("the link is up", || host.namespace.run(&show).contains("state UP"));
        }
    }
}

/// Traffic goes from `sender` to `receiver`.
#[derive(Clone)]
pub struct Network {
    pub sender: Host,
    pub receiver: Host,
    /// The router's side towards the sender, and towards the receiver.
    pub router: Option<[Host; 2]>,
}

impl Network {
    /// `tx0` in one namespace, `rx0` in the other.
    pub fn pair() -> Self {
        Self::pair_with("")
    }

    /// `options` are those of `ip link add`, for both ends.
    pub fn pair_with(options: &str) -> Self {
        let sender = Host::new(&Namespace::create(), "tx0", 1, 1);
        let receiver = Host::new(&Namespace::create(), "rx0", 1, 2);
        sender.connect(&receiver, options);
        Self { sender, receiver, router: None }
    }

    /// `tx0` to the router's `in0`, and its `out0` to `rx0`.
    pub fn routed() -> Self {
        let sender = Host::new(&Namespace::create(), "tx0", 1, 1);
        let receiver = Host::new(&Namespace::create(), "rx0", 2, 2);
        let router = Namespace::create();
        let sides = [Host::new(&router, "in0", 1, 254), Host::new(&router, "out0", 2, 254)];
        router.set_sysctl("net/ipv4/ip_forward", "1");
        router.set_sysctl("net/ipv6/conf/all/forwarding", "1");
        for (host, side) in [&sender, &receiver].into_iter().zip(&sides) {
            host.connect(side, "");
            host.namespace.run(&format!("ip route add default via {}", side.ipv4));
            host.namespace.run(&format!("ip route add default via {}", side.ipv6));
        }
        Self { sender, receiver, router: Some(sides) }
    }

    /// Delays the way back, so that the qdiscs on the way out stay free. Needs netem.
    pub fn add_round_trip_ms(&self, delay_ms: u32) {
        self.receiver.namespace.run(&format!("tc qdisc add dev rx0 root netem delay {delay_ms}ms limit 10000"));
    }

    /// The interface at which the traffic meets a rule for `direction`: the router's, if there is one.
    pub fn enforcer(&self, direction: &str) -> &Host {
        match (&self.router, direction) {
            (Some([towards_sender, _]), "ingress") => towards_sender,
            (Some([_, towards_receiver]), _) => towards_receiver,
            (None, "ingress") => &self.receiver,
            (None, _) => &self.sender,
        }
    }
}
