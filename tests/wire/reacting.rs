//! Adaptive rates, breakers and bans, with a real load and real servers.

use std::{
    io::{ErrorKind, Read, Write},
    net::{IpAddr, TcpListener, TcpStream},
    sync::atomic::{AtomicBool, AtomicU16, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use rustix::process::Signal;
use sluis_lab::{
    MBIT, assert_within,
    daemon::{Instance, packets, rule},
    terminal::Terminal,
    topology::Network,
    udp::{self, Flow},
    wait_until,
};

use crate::support::{checked_metrics, on_both_backends, policy};

fn rate_mbit(network: &Network) -> f64 {
    udp::send(network, [Flow::new(5000, 12 * MBIT, 2.0)])[0].bps_within(1.0..2.0) / 1e6
}

fn wait_for_state(sluis: &Instance, list: &str, state: &str) {
    wait_until(&format!("one of the {list} is {state}"), || {
        thread::sleep(Duration::from_millis(50));
        sluis.status()[list][0]["state"] == state
    });
}

/// The lines of the log about `subject`, up to their reasons.
fn changes(sluis: &mut Instance, subject: &str) -> Vec<String> {
    let log = sluis.daemon().output();
    log.lines().filter_map(|line| Some(line.split_once(subject)?.1.split([',', ':']).next()?.to_owned())).collect()
}

#[test]
fn native_a_cpu_load_lowers_an_adaptive_rate_which_then_recovers() {
    let network = Network::pair();
    let keys = "cir = '10mbit'; adaptive = { signal = 'cpu', above = '90%', floor = '4mbit' }; [metrics]; listen = '127.0.0.1:9641'";
    let mut sluis = Instance::with_rule(&network, "ingress", keys);
    let (is_done, deadline) = (AtomicBool::new(false), Instant::now() + Duration::from_secs(40));
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                while !is_done.load(Relaxed) && Instant::now() < deadline {
                    std::hint::spin_loop()
                }
            });
        }
        wait_until("the rate is at its floor", || sluis.rule("test")["cir_bps"] == 4 * MBIT);
        assert_within("at the floor", rate_mbit(&network), 4.0, 0.05);
        assert!(
            checked_metrics(&sluis)
                .contains(r#"sluis_controller_share_ratio{subject="rule test",controller="adaptive"} 0.4"#)
        );
        println!(
            "{}",
            Terminal::run(&sluis.command("top"), 80, 24).wait_for("40% of 10 Mbit/s (adaptive, lowered); cpu is")
        );
        is_done.store(true, Relaxed);
    });
    wait_for_state(&sluis, "throttles", "recovering");
    assert!(sluis.rule("test")["cir_bps"].as_u64() < Some(6 * MBIT));
    wait_for_state(&sluis, "throttles", "full");
    assert_within("recovered", rate_mbit(&network), 10.0, 0.05);
    assert_eq!(changes(&mut sluis, "rule test: its rate is "), ["lowered", "recovering", "full"]);
}

#[test]
fn native_every_signal_is_read() {
    let network = Network::pair();
    let signals = ["cpu", "load", "cpu-pressure", "memory-pressure", "io-pressure"];
    let one = |(port, signal): (u16, &str)| {
        let above = if signal == "load" { "900" } else { "'100%'" };
        rule(
            signal,
            "rx0",
            "ingress",
            &format!(
                "match = {{ port = {port} }}; cir = '1mbit'; adaptive = {{ signal = '{signal}', above = {above} }}"
            ),
        )
    };
    let known = if std::fs::read("/proc/pressure/cpu").is_ok() { 5 } else { 2 };
    let sluis =
        Instance::running(&network.receiver.namespace, &(1..).zip(signals).take(known).map(one).collect::<String>());
    wait_until("each has a reading", || {
        let status = sluis.sluis("status").success();
        signals[..known].iter().all(|signal| status.contains(&format!("(adaptive, full); {signal} is ")))
    });
    if known < signals.len() {
        sluis.apply(&one((1, "io-pressure")), "").failure(1, "this kernel gives no /proc/pressure/io");
    }
}

const BREAKER: &str = "interval = '100ms'; timeout = '500ms'; open-for = '500ms'; successes = 8; warm-up = '2s'";

#[test]
fn a_breaker_opens_when_its_server_stops_and_closes_after_the_restart() {
    let network = Network::pair();
    let listen = || network.receiver.namespace.enter(|| TcpListener::bind("10.0.1.2:8080")).unwrap();
    let server = listen();
    let keys = format!(
        "cir = '10mbit'; breaker = 'db'; fallback = '2mbit'; [metrics]; listen = '127.0.0.1:9641'; [breaker.db]; probe = 'tcp://10.0.1.2:8080'; {BREAKER}"
    );
    let mut sluis = Instance::with_rule(&network, "egress", &keys);
    // The probes leave through the rule, which this flood saturates.
    assert_within("closed", udp::send(&network, [Flow::new(5000, 50 * MBIT, 2.0)])[0].bps_within(1.0..2.0), 10e6, 0.05);
    drop(server);
    wait_for_state(&sluis, "breakers", "open");
    assert_within("open", rate_mbit(&network), 2.0, 0.05);
    assert!(
        sluis.sluis("status").success().contains("db is open, since 3 of the last 5 probes failed: Connection refused")
    );
    assert!(checked_metrics(&sluis).contains(r#"sluis_breaker_state{breaker="db",state="open"} 1"#));
    // An override changes the full rate, and the breaker still has the last word.
    sluis.sluis("set test --cir 8mbit").success();
    assert_eq!(sluis.rule("test")["cir_bps"], 2 * MBIT);

    let (_server, mut rates) = (listen(), Vec::new());
    wait_until("the rate is back", || {
        rates.push(sluis.rule("test")["cir_bps"].as_u64().unwrap());
        rates.last() == Some(&(8 * MBIT))
    });
    rates.dedup();
    assert!(rates.is_sorted() && rates.len() > 5, "{rates:?}");
    assert_eq!(changes(&mut sluis, "breaker db: "), ["open", "half-open", "warming-up", "closed"]);
}

#[test]
fn a_breaker_counts_errors_and_slow_answers_of_an_http_probe() {
    const SLOW: u16 = 1;
    let network = Network::pair();
    let server = network.receiver.namespace.enter(|| TcpListener::bind("10.0.1.2:8080")).unwrap();
    let status: &'static _ = Box::leak(Box::new(AtomicU16::new(200)));
    thread::spawn(move || {
        let mut unanswered = Vec::new();
        for mut stream in server.incoming().take(600).flatten() {
            let mut request = [0; 1024];
            let is_right = stream.read(&mut request).is_ok() && request.starts_with(b"GET /health?deep=1 HTTP/1.1");
            match status.load(Relaxed) {
                SLOW => unanswered.push(stream),
                status => {
                    _ = write!(
                        stream,
                        "HTTP/1.1 {} x\r\ncontent-length: 0\r\n\r\n",
                        if is_right { status } else { 404 }
                    )
                }
            }
        }
    });
    let keys = format!(
        "cir = '10mbit'; breaker = 'web'; fallback = '5%'; [breaker.web]; probe = 'http://10.0.1.2:8080/health?deep=1'; {BREAKER}"
    );
    let sluis = Instance::with_rule(&network, "egress", &keys);
    for (answer, reason) in [(503, "the answer was 503"), (SLOW, "no answer within 500 ms")] {
        status.store(answer, Relaxed);
        wait_for_state(&sluis, "breakers", "open");
        assert!(sluis.sluis("status").success().contains(reason));
        status.store(204, Relaxed);
        wait_for_state(&sluis, "breakers", "closed");
    }
}

on_both_backends!(new_connections_are_reset_while_a_breaker_is_open and police);

fn new_connections_are_reset_while_a_breaker_is_open(treatment: &str) {
    for (network, direction) in
        [(Network::pair(), "egress"), (Network::pair(), "ingress"), (Network::routed(), "egress")]
    {
        let host = network.enforcer(direction);
        let listen = || host.namespace.enter(|| TcpListener::bind("127.0.0.1:8080")).unwrap();
        let (health, service) = (listen(), network.receiver.namespace.enter(|| TcpListener::bind("[::]:80")).unwrap());
        let rules = [("test", "match = { dst-port = 80 }; cir = '10mbit'; breaker = 'db'; fallback = 'reject'")];
        let breaker = format!("[breaker.db]; probe = 'tcp://127.0.0.1:8080'; {BREAKER}").replace("; ", "\n");
        let sluis =
            Instance::running(&host.namespace, &(policy(treatment, host.interface, direction, &rules) + &breaker));
        // A SYN that is only dropped would time out.
        let connect = |address: IpAddr| {
            network
                .sender
                .namespace
                .enter(|| TcpStream::connect_timeout(&(address, 80).into(), Duration::from_millis(900)))
        };
        let (mut client, (mut served, _)) = (connect(network.receiver.ipv4).unwrap(), service.accept().unwrap());

        drop(health);
        wait_for_state(&sluis, "breakers", "open");
        for address in [network.receiver.ipv4, network.receiver.ipv6] {
            assert_eq!(connect(address).unwrap_err().kind(), ErrorKind::ConnectionRefused, "{direction} to {address}");
        }
        client.write_all(b"still here").and_then(|()| served.read_exact(&mut [0; 10])).unwrap();
        assert_eq!(packets(&sluis.rule("test"), "rejected"), 2);
        let _health = listen();
        wait_until("a connection gets through", || connect(network.receiver.ipv6).is_ok());
    }
}

#[test]
fn a_ban_strikes_a_key_that_keeps_exceeding_and_ends_on_time_or_when_lifted() {
    let network = Network::pair();
    let sources = ["10.0.1.11", "10.0.1.12", "10.0.1.13", "10.0.1.14"];
    sources.iter().for_each(|source| _ = network.sender.namespace.run(&format!("ip address add {source}/24 dev tx0")));
    let keys = "per = 'src'; cir = '1mbit'; keys = { '10.0.1.13' = '4mbit' }; ban = { after = '2s', for = '9s' }; max-flows = 16";
    let mut sluis = Instance::with_rule(&network, "ingress", keys);
    sluis.sluis("allow 10.0.1.14").success();
    let flow = |source: usize, kbit: u64, seconds| Flow {
        source: sources[source].parse().ok(),
        ..Flow::new(5000 + source as u16, kbit * 1000, seconds)
    };
    let offend =
        || udp::send(&network, [flow(0, 3000, 5.0), flow(1, 900, 5.0), flow(2, 3000, 5.0), flow(3, 3000, 5.0)]);
    let passes = || udp::send(&network, [flow(0, 500, 0.1)])[0].received() > 0;

    let [greedy, others @ ..] = offend();
    others.iter().for_each(udp::Delivery::assert_lossless);
    assert!(greedy.bps_within(0.5..1.5) > 0.9e6 && greedy.bps_within(4.5..5.0) == 0.0);
    let bans = sluis.sluis("bans --json").json();
    assert_eq!((bans["bans"].as_array().unwrap().len(), &bans["bans"][0]["key"]), (1, &sources[0].into()));
    assert!(sluis.sluis("status").success().contains("banned     1 key of rule test"));
    assert!(sluis.sluis("flows test").success().contains("banned "));
    assert_eq!(sluis.sluis("explain --src 10.0.1.11 --json").json()["outcome"], "banned");
    sluis.sluis("unban 10.0.1.12").failure(1, "is not banned");
    assert_eq!(sluis.sluis("unban 10.0.1.0/24").success(), "1 ban lifted\n");
    assert!(passes());

    offend();
    sluis.apply(&rule("test", "rx0", "ingress", &keys.replace("= 16", "= 32")), "").success();
    let left = Duration::from_millis(sluis.sluis("bans --json").json()["bans"][0]["ends_in_ms"].as_u64().unwrap());
    let (end, log) = (Instant::now() + left, sluis.daemon().output());
    assert_eq!(
        log.matches("rule test: 10.0.1.11 is banned for 9s: it offered over 1 Mbit/s for 2s").count(),
        2,
        "{log}"
    );
    sluis.stop_with(Signal::KILL);
    // Neither silence nor a crowd of other keys takes its slot.
    thread::sleep(Duration::from_secs(1));
    sluis_lab::blast::Blaster::new(&network, sluis_lab::blast::Sources { first: 0, count: 1000, ipv6: false })
        .send_ns(1000);
    assert!(!passes() && Instant::now() < end);
    thread::sleep(end.saturating_duration_since(Instant::now()));
    assert!(passes());
}
