//! Bulk TCP flows, with iperf3.

use serde_json::Value;

use crate::{process::Process, topology::Network, wait_until};

/// A full frame, over the payload that it carries with IPv4 and TCP timestamps.
const WIRE_BYTES_PER_PAYLOAD_BYTE: f64 = 1514.0 / 1448.0;

#[derive(Clone, Copy, Debug)]
pub struct Bulk {
    pub congestion_control: &'static str,
    pub port: u16,
    pub flows: u32,
    pub seconds: u32,
    /// Sent first, and left out of the result.
    pub warm_up_seconds: u32,
}

/// iperf3's report, as the receiver saw it.
pub struct Transfer {
    sender: Value,
    receiver: Value,
}

impl Bulk {
    pub fn new(congestion_control: &'static str, flows: u32, seconds: u32) -> Self {
        Self { congestion_control, port: 5201, flows, seconds, warm_up_seconds: 0 }
    }

    pub fn run(self, network: &Network) -> Transfer {
        self.run_while(network, || ())
    }

    /// Does `meanwhile` once the flows have started.
    pub fn run_while(self, network: &Network, meanwhile: impl FnOnce()) -> Transfer {
        let (sender, receiver) = (&network.sender.namespace, &network.receiver.namespace);
        let mut server = Process::spawn(receiver.command("iperf3").args([
            "--server",
            "--one-off",
            "--json",
            "--port",
            &self.port.to_string(),
        ]));
        wait_until("iperf3 listens", || {
            receiver.run("ss --listening --tcp --numeric").contains(&format!(":{}", self.port))
        });
        let arguments = format!(
            "--json --client {} --port {} --congestion {} --parallel {} --time {} --length 16K",
            network.receiver.ipv4,
            self.port,
            self.congestion_control,
            self.flows,
            self.warm_up_seconds + self.seconds,
        );
        let mut client = Process::spawn(sender.command("iperf3").args(arguments.split_whitespace()));
        meanwhile();
        let [sender, receiver] = [&mut client, &mut server].map(|process| {
            assert!(process.wait().success(), "iperf3 failed: {}", process.output());
            let mut report: Value = serde_json::from_str(&process.output()).unwrap();
            let intervals = report["intervals"].as_array_mut().unwrap();
            intervals.drain(..self.warm_up_seconds as usize);
            intervals.truncate(self.seconds as usize);
            report["intervals"].take()
        });
        Transfer { sender, receiver }
    }
}

impl Transfer {
    /// What arrived in each second, as a rate of frames.
    pub fn wire_bps_by_second(&self) -> Vec<f64> {
        let seconds = self.receiver.as_array().unwrap().iter();
        seconds.map(|second| number(&second["sum"]["bits_per_second"]) * WIRE_BYTES_PER_PAYLOAD_BYTE).collect()
    }

    pub fn seconds(&self) -> f64 {
        self.receiver.as_array().unwrap().iter().map(|second| number(&second["sum"]["seconds"])).sum()
    }

    pub fn wire_bps(&self) -> f64 {
        self.bytes_by_flow().iter().sum::<f64>() * 8.0 * WIRE_BYTES_PER_PAYLOAD_BYTE / self.seconds()
    }

    /// Jain's index: 1 if all flows got the same.
    pub fn fairness(&self) -> f64 {
        let flows = self.bytes_by_flow();
        flows.iter().sum::<f64>().powi(2) / (flows.len() as f64 * flows.iter().map(|bytes| bytes * bytes).sum::<f64>())
    }

    /// Of the senders' smoothed round-trip times, sampled once a second.
    pub fn median_rtt_ms(&self) -> f64 {
        let streams = self.sender.as_array().unwrap().iter().flat_map(|second| second["streams"].as_array().unwrap());
        crate::percentile(streams.map(|stream| number(&stream["rtt"]) / 1e3), 0.5)
    }

    pub fn retransmissions(&self) -> u64 {
        self.sender.as_array().unwrap().iter().map(|second| number(&second["sum"]["retransmits"]) as u64).sum()
    }

    fn bytes_by_flow(&self) -> Vec<f64> {
        let seconds = self.receiver.as_array().unwrap();
        let flows = 0..seconds[0]["streams"].as_array().unwrap().len();
        flows.map(|flow| seconds.iter().map(|second| number(&second["streams"][flow]["bytes"])).sum()).collect()
    }
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}
