//! What the controllers keep through a restart of the daemon, in the store's types.

use super::{
    Controllers,
    adaptive::{self, Governor},
    breaker::{self, Circuit},
};
use crate::{
    policy::{EntryId, throttle::WHOLE},
    store::formats::{SavedCircuit, SavedCircuitPhase, SavedControllers, SavedGovernor, SavedGovernorPhase},
};

impl Controllers {
    pub fn saved(&self) -> SavedControllers {
        let lowered = self.governors.iter().filter(|(_, governor)| governor.share < WHOLE);
        let tripped = self.circuits.iter().filter(|(_, circuit)| !circuit.is_closed());
        SavedControllers {
            governors: lowered.map(|(id, governor)| (id.encode(), save_governor(governor))).collect(),
            circuits: tripped.map(|(name, circuit)| (name.clone(), save_circuit(circuit))).collect(),
        }
    }

    pub(super) fn restore(&mut self, saved: SavedControllers, now_ns: u64) {
        for (id, governor) in saved.governors {
            self.governors.extend(EntryId::decode(&id).map(|id| (id, restore_governor(governor))));
        }
        for (name, circuit) in saved.circuits {
            self.circuits.insert(name, restore_circuit(circuit, now_ns));
        }
    }
}

fn save_governor(governor: &Governor) -> SavedGovernor {
    let phase = match governor.phase {
        adaptive::Phase::Full => SavedGovernorPhase::Full,
        adaptive::Phase::Lowered => SavedGovernorPhase::Lowered,
        adaptive::Phase::Recovering => SavedGovernorPhase::Recovering,
    };
    SavedGovernor { share: governor.share, phase }
}

fn restore_governor(saved: SavedGovernor) -> Governor {
    let mut governor = Governor::default();
    governor.share = saved.share;
    governor.phase = match saved.phase {
        SavedGovernorPhase::Full => adaptive::Phase::Full,
        SavedGovernorPhase::Lowered => adaptive::Phase::Lowered,
        SavedGovernorPhase::Recovering => adaptive::Phase::Recovering,
    };
    governor
}

fn save_circuit(circuit: &Circuit) -> SavedCircuit {
    let phase = match circuit.phase {
        breaker::Phase::Closed => SavedCircuitPhase::Closed,
        breaker::Phase::Open { since_ns } => SavedCircuitPhase::Open { since_ns },
        breaker::Phase::HalfOpen { successes } => SavedCircuitPhase::HalfOpen { successes },
        breaker::Phase::WarmingUp { since_ns } => SavedCircuitPhase::WarmingUp { since_ns },
    };
    SavedCircuit { phase, reason: circuit.reason.clone() }
}

/// After a reboot the saved times lie in the future.
fn restore_circuit(saved: SavedCircuit, now_ns: u64) -> Circuit {
    let mut circuit = Circuit::default();
    circuit.reason = saved.reason;
    circuit.phase = match saved.phase {
        SavedCircuitPhase::Closed => breaker::Phase::Closed,
        SavedCircuitPhase::Open { since_ns } => breaker::Phase::Open { since_ns: since_ns.min(now_ns) },
        SavedCircuitPhase::HalfOpen { successes } => breaker::Phase::HalfOpen { successes },
        SavedCircuitPhase::WarmingUp { since_ns } => breaker::Phase::WarmingUp { since_ns: since_ns.min(now_ns) },
    };
    circuit
}
