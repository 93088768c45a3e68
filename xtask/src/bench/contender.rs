//! The ways to limit traffic that are compared, each on a veth pair of its own. Every rate is so
//! high that every packet passes, which is the case in which a bucket is written to.

use std::net::Ipv4Addr;

use sluis_lab::{
    blast::{Blaster, PORT, Sources},
    daemon::{Instance, packets, rule},
    topology::Network,
};

use super::test_run;

pub const PER_SOURCE: &str = r#"per = "src"; cir = "10gbit""#;
const NFT_LIMIT: &str = "rate over 1000 mbytes/second";

pub struct Contender {
    pub name: &'static str,
    pub network: Network,
    pub blaster: Blaster,
    /// Its policy is in force for as long as this lives.
    pub sluis: Instance,
    /// How many packets it has metered.
    count: fn(&Self) -> u64,
}

impl Contender {
    fn new(name: &'static str, sources: Sources, count: fn(&Self) -> u64) -> Self {
        let network = Network::pair();
        Self {
            name,
            blaster: Blaster::new(&network, sources),
            sluis: Instance::new(&network.receiver.namespace),
            network,
            count,
        }
    }

    pub fn metered_packets(&self) -> u64 {
        (self.count)(self)
    }

    pub fn bare(sources: Sources) -> Self {
        Self::new("bare", sources, |bare| {
            bare.network.receiver.namespace.try_run("ip -json -statistics link show rx0").json()[0]["stats64"]["rx"]["packets"].as_u64().unwrap()
        })
    }

    /// What the hook costs by itself, which no program can go under.
    pub fn empty_program(sources: Sources) -> Self {
        let contender = Self { name: "an empty program", ..Self::bare(sources) };
        test_run::attach_empty_program(&contender.network.receiver);
        contender
    }

    /// The last rule or plan of `policy` is the one that must take the packets.
    pub fn sluis(name: &'static str, sources: Sources, policy: &str) -> Self {
        let mut contender = Self::new(name, sources, |contender| {
            let status = contender.sluis.status();
            let matched_rule = status["rules"].as_array().unwrap().last().unwrap_or(&status["plans"][0]);
            assert_eq!(packets(matched_rule, "dropped"), 0);
            packets(matched_rule, "conform")
        });
        let rows = (0..sources.count)
            .filter(|_| policy.contains("[subscribers]"))
            .map(|number| format!("{number},all,{}\n", address(number)));
        contender
            .sluis
            .write("subscribers.csv", &["id,plan,addresses\n".to_owned()].into_iter().chain(rows).collect::<String>());
        contender.sluis.start(policy);
        contender
    }

    pub fn sluis_rule(name: &'static str, sources: Sources, keys: &str) -> Self {
        Self::sluis(name, sources, &rule("test", "rx0", "ingress", keys))
    }

    pub fn sluis_unmatched(sources: Sources) -> Self {
        let keys = r#"match = { protocol = "udp", dst-port = 53 }; cir = "1mbit""#;
        Self {
            count: |contender| packets(&contender.sluis.status(), "unmatched"),
            ..Self::sluis_rule("sluis", sources, keys)
        }
    }

    /// The last of `count` rules takes the packets.
    pub fn sluis_rules(name: &'static str, sources: Sources, count: u16) -> Self {
        let one = |port: u16| {
            let keys = format!(r#"match = {{ protocol = "udp", dst-port = {port} }}; cir = "10gbit""#);
            rule(&format!("port-{port}"), "rx0", "ingress", &keys)
        };
        Self::sluis(name, sources, &(PORT + 1 - count..=PORT).map(one).collect::<String>())
    }

    pub fn sluis_subscribers(sources: Sources) -> Self {
        Self::sluis(
            "sluis",
            sources,
            "[plan.all]\nup = { cir = '10gbit' }\n[subscribers]\nfile = 'subscribers.csv'\ninterface = 'rx0'",
        )
    }

    /// On the netdev ingress hook, the earliest and cheapest that nftables has.
    fn nftables(name: &'static str, sources: Sources, definitions: &str, statement: &str) -> Self {
        let contender = Self::new(name, sources, |contender| {
            let chain = contender.network.receiver.namespace.run("nft list chain netdev bench in");
            number_after(&chain, "packets")
        });
        let hook = "type filter hook ingress device rx0 priority 0";
        let ruleset =
            format!("table netdev bench {{\n{definitions}\nchain in {{\n{hook}\n{statement} drop\ncounter\n}}\n}}\n");
        contender.network.receiver.namespace.run(&format!("nft -f {}", contender.sluis.write("ruleset.nft", &ruleset)));
        contender
    }

    pub fn nftables_limit(sources: Sources) -> Self {
        Self::nftables("nftables limit", sources, "", &format!("limit {NFT_LIMIT}"))
    }

    pub fn nftables_meter(sources: Sources) -> Self {
        let (kind, field) = if sources.ipv6 { ("ipv6_addr", "ip6 saddr") } else { ("ipv4_addr", "ip saddr") };
        let set =
            format!("set sources {{ type {kind}; flags dynamic, timeout; timeout 10m; size {}; }}", 2 * sources.count);
        Self::nftables("nftables meter", sources, &set, &format!("update @sources {{ {field} limit {NFT_LIMIT} }}"))
    }

    pub fn nftables_named_limits(sources: Sources) -> Self {
        let limits: String = (0..sources.count).map(|number| format!("limit l{number} {{ {NFT_LIMIT} }}\n")).collect();
        let elements: String = (0..sources.count).map(|number| format!("{} : l{number},\n", address(number))).collect();
        let map = format!(
            "{limits}map limits {{ type ipv4_addr : limit; size {}; elements = {{ {elements} }} }}",
            sources.count
        );
        Self::nftables("nftables map of limits", sources, &map, "limit name ip saddr map @limits")
    }

    pub fn hashlimit(sources: Sources) -> Self {
        let contender = Self::new("iptables hashlimit", sources, |contender| {
            number_after(
                &contender.network.receiver.namespace.run("iptables-legacy -t raw -L PREROUTING -nvx"),
                "ACCEPT",
            )
        });
        contender.network.receiver.namespace.run(&format!(
            "iptables-legacy -t raw -A PREROUTING -m hashlimit --hashlimit-name bench --hashlimit-mode srcip --hashlimit-above 1000mb/s \
             --hashlimit-htable-size {0} --hashlimit-htable-max {0} --hashlimit-htable-expire 600000 --hashlimit-htable-gcinterval 600000 -j DROP",
            (2 * sources.count).min(1 << 20)
        ));
        contender
    }

    /// Qdiscs work on egress, so these sit on the sender's end. `batch` is for `tc`.
    fn qdisc(name: &'static str, sources: Sources, batch: &str) -> Self {
        let contender = Self::new(name, sources, |contender| {
            let root =
                &contender.network.sender.namespace.try_run("tc -json -statistics qdisc show dev tx0 root").json()[0];
            root["packets"].as_u64().unwrap() - root["options"]["direct_packets_stat"].as_u64().unwrap_or(0)
        });
        contender.network.sender.namespace.run(&format!("tc -batch {}", contender.sluis.write("batch.tc", batch)));
        contender
    }

    pub fn tbf(sources: Sources) -> Self {
        Self::qdisc("TBF", sources, "qdisc add dev tx0 root tbf rate 10gbit burst 10mb limit 10mb")
    }

    /// A class for each source, found through two levels of u32 hash tables.
    pub fn htb(sources: Sources) -> Self {
        let filter = "filter add dev tx0 parent 1: prio 1 protocol ip";
        let mut batch = format!(
            "qdisc add dev tx0 root handle 1: htb\n{filter} handle 1: u32 divisor 256\n\
             {filter} u32 match u32 0 0 hashkey mask 0x0000ff00 at 12 link 1:\n"
        );
        for number in 0..sources.count {
            let (third, fourth, class) = (number >> 8, number & 0xff, number + 1);
            let table = third + 2;
            if fourth == 0 {
                batch += &format!(
                    "{filter} handle {table:x}: u32 divisor 256\n\
                     {filter} u32 ht 1:{third:x}: match u32 0 0 hashkey mask 0x000000ff at 12 link {table:x}:\n"
                );
            }
            batch += &format!(
                "class add dev tx0 parent 1: classid 1:{class:x} htb rate 10gbit burst 1mb cburst 1mb quantum 1514\n\
                 {filter} u32 ht {table:x}:{fourth:x}: match ip src {} flowid 1:{class:x}\n",
                address(number)
            );
        }
        Self::qdisc("HTB with u32 hashing", sources, &batch)
    }
}

fn address(number: u32) -> Ipv4Addr {
    (0x0b00_0000 + number).into()
}

fn number_after(text: &str, word: &str) -> u64 {
    text.split_whitespace().skip_while(|found| *found != word).nth(1).unwrap().parse().unwrap()
}
