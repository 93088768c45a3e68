//! Paced UDP flows, and what arrives of them.

use std::{
    io::ErrorKind,
    net::{IpAddr, SocketAddr, UdpSocket},
    ops::Range,
    panic::{self, AssertUnwindSafe},
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use rustix::net::sockopt::{set_socket_recv_buffer_size_force, set_socket_send_buffer_size_force};

use crate::topology::Network;

const SOCKET_BUFFER_BYTES: usize = 64 << 20;

#[derive(Clone, Debug)]
pub struct Flow {
    pub port: u16,
    /// Of whole frames. `u64::MAX` sends back to back.
    pub rate_bps: u64,
    pub frame_bytes: usize,
    pub count: u64,
    pub ipv6: bool,
    /// One of the sender's addresses.
    pub source: Option<IpAddr>,
    /// From the start of all the flows to its own.
    pub delay: Duration,
    /// How long the receiver waits for stragglers.
    pub linger: Duration,
    /// It ends with the work of [`send_while`], if that comes before `count`.
    pub ends_with_work: bool,
}

impl Flow {
    pub fn new(port: u16, rate_bps: u64, seconds: f64) -> Self {
        Self::of_frames(port, rate_bps, seconds, 1250)
    }

    pub fn of_frames(port: u16, rate_bps: u64, seconds: f64, frame_bytes: usize) -> Self {
        let count = (rate_bps as f64 * seconds / 8.0) as u64 / frame_bytes as u64;
        Self {
            port,
            rate_bps,
            frame_bytes,
            count,
            ipv6: false,
            source: None,
            delay: Duration::ZERO,
            linger: Duration::from_millis(100),
            ends_with_work: false,
        }
    }

    /// For as long as the work of [`send_while`] takes, and at most two minutes.
    pub fn throughout(port: u16, rate_bps: u64) -> Self {
        Self { ends_with_work: true, linger: Duration::from_millis(400), ..Self::new(port, rate_bps, 120.0) }
    }

    pub fn burst(port: u16, count: u64) -> Self {
        Self { rate_bps: u64::MAX, count, ..Self::new(port, 0, 0.0) }
    }

    fn payload_bytes(&self) -> usize {
        self.frame_bytes - 14 - if self.ipv6 { 40 } else { 20 } - 8
    }
}

/// Times count from the start of all the flows.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub sequence: u64,
    pub sent: Duration,
    pub received: Duration,
}

#[derive(Debug)]
pub struct Delivery {
    pub flow: Flow,
    pub send_times: Vec<Duration>,
    pub arrivals: Vec<Arrival>,
}

impl Delivery {
    pub fn received(&self) -> u64 {
        self.arrivals.len() as u64
    }

    pub fn received_bits(&self) -> f64 {
        (self.arrivals.len() * self.flow.frame_bytes * 8) as f64
    }

    pub fn sending_seconds(&self) -> f64 {
        (*self.send_times.last().unwrap() - self.send_times[0]).as_secs_f64()
    }

    /// The rate of arrival from half a second in until the last packet was sent. It is the median
    /// over many spans, so that a moment in which the machine stood still does not count.
    pub fn steady_bps(&self) -> f64 {
        let end = *self.send_times.last().unwrap();
        let times: Vec<_> = self
            .arrivals
            .iter()
            .map(|arrival| arrival.received)
            .filter(|&time| time.as_secs_f64() > 0.5 && time < end)
            .collect();
        let span = (times.len() / 10).min(100).max(times.len() / 100);
        let rates = times.iter().zip(&times[span..]).map(|(first, last)| span as f64 / (*last - *first).as_secs_f64());
        crate::percentile(rates, 0.5) * (self.flow.frame_bytes * 8) as f64
    }

    /// The mean rate of arrival between two times.
    pub fn bps_within(&self, seconds: Range<f64>) -> f64 {
        let frames = self.arrivals.iter().filter(|arrival| seconds.contains(&arrival.received.as_secs_f64())).count();
        (frames * self.flow.frame_bytes * 8) as f64 / (seconds.end - seconds.start)
    }

    #[track_caller]
    pub fn assert_lossless(&self) {
        assert_eq!(self.received(), self.send_times.len() as u64, "the flow to port {} lost packets", self.flow.port);
    }
}

/// Sends all flows at once.
pub fn send<const N: usize>(network: &Network, flows: [Flow; N]) -> [Delivery; N] {
    send_while(network, flows, || ())
}

/// Does `meanwhile` on this thread once the flows have started.
pub fn send_while<const N: usize>(network: &Network, flows: [Flow; N], meanwhile: impl FnOnce()) -> [Delivery; N] {
    let sockets = flows.each_ref().map(|flow| connect(network, flow));
    let done = [const { AtomicBool::new(false) }; N];
    let (start, work_is_done) = (Instant::now(), &AtomicBool::new(false));
    thread::scope(|scope| {
        let mut ends = sockets.iter().zip(&done);
        let running = flows.each_ref().map(|flow| {
            let ((sender, receiver), done) = ends.next().unwrap();
            let arrivals = scope.spawn(move || receive(receiver, start, done));
            let send_times = scope.spawn(move || {
                let times = transmit(sender, flow, start, work_is_done);
                thread::sleep(flow.linger);
                done.store(true, Ordering::Relaxed);
                times
            });
            (flow, send_times, arrivals)
        });
        let outcome = panic::catch_unwind(AssertUnwindSafe(meanwhile));
        work_is_done.store(true, Ordering::Relaxed);
        outcome.unwrap_or_else(|cause| panic::resume_unwind(cause));
        running.map(|(flow, send_times, arrivals)| Delivery {
            flow: flow.clone(),
            send_times: send_times.join().unwrap(),
            arrivals: arrivals.join().unwrap(),
        })
    })
}

fn connect(network: &Network, flow: &Flow) -> (UdpSocket, UdpSocket) {
    let [from, to] = [&network.sender, &network.receiver].map(|host| if flow.ipv6 { host.ipv6 } else { host.ipv4 });
    let receiver = network.receiver.namespace.enter(|| UdpSocket::bind((to, flow.port))).unwrap();
    let sender = network.sender.namespace.enter(|| UdpSocket::bind((flow.source.unwrap_or(from), 0))).unwrap();
    set_socket_recv_buffer_size_force(&receiver, SOCKET_BUFFER_BYTES).unwrap();
    // A shaper holds packets that still count against their socket.
    set_socket_send_buffer_size_force(&sender, SOCKET_BUFFER_BYTES).unwrap();
    receiver.set_read_timeout(Some(Duration::from_millis(20))).unwrap();
    sender.connect(SocketAddr::new(to, flow.port)).unwrap();
    (sender, receiver)
}

fn transmit(socket: &UdpSocket, flow: &Flow, start: Instant, work_is_done: &AtomicBool) -> Vec<Duration> {
    let mut payload = vec![0; flow.payload_bytes()];
    let send_one = |sequence: u64| {
        let due = Duration::from_secs_f64((sequence * flow.frame_bytes as u64 * 8) as f64 / flow.rate_bps as f64);
        thread::sleep((flow.delay + due).saturating_sub(start.elapsed()));
        let now = start.elapsed();
        payload[..16].copy_from_slice(&(u128::from(sequence) << 64 | now.as_nanos()).to_be_bytes());
        // A packet that cannot be sent is a packet that does not arrive.
        let _ = socket.send(&payload);
        now
    };
    (0..flow.count)
        .take_while(|_| !(flow.ends_with_work && work_is_done.load(Ordering::Relaxed)))
        .map(send_one)
        .collect()
}

fn receive(socket: &UdpSocket, start: Instant, done: &AtomicBool) -> Vec<Arrival> {
    let (mut arrivals, mut stamp) = (Vec::new(), [0; 16]);
    loop {
        match socket.recv(&mut stamp) {
            Ok(_) => {
                let stamp = u128::from_be_bytes(stamp);
                let (sequence, sent) = ((stamp >> 64) as u64, Duration::from_nanos(stamp as u64));
                arrivals.push(Arrival { sequence, sent, received: start.elapsed() });
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock && done.load(Ordering::Relaxed) => return arrivals,
            Err(_) => {}
        }
    }
}
