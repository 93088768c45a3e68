//! A rate that follows the host's load.
//!
//! It falls quickly above one threshold and climbs under a lower one, in steps that shrink as the
//! signal nears that. So it comes to rest between the two, even if the traffic causes the load.

use super::describe_share;
use crate::policy::{
    controls::Adaptive,
    names,
    throttle::{Parts, WHOLE},
};

const STEEPEST_FALL: f64 = 0.7;
const STEEPEST_CLIMB: f64 = 1.1;
const GENTLEST_CLIMB: f64 = 1.01;
/// In a row, so that one spike or one lull moves nothing.
const READINGS_TO_FALL: u32 = 2;
const READINGS_TO_CLIMB: u32 = 3;

#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub level: f64,
    /// Where a signal that lags is going.
    pub heading: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Full,
    Lowered,
    Recovering,
}

#[derive(Clone, Debug)]
pub struct Governor {
    pub share: Parts,
    pub level: Option<f64>,
    pub phase: Phase,
    high_readings: u32,
    low_readings: u32,
}

impl Default for Governor {
    fn default() -> Self {
        Self { share: WHOLE, level: None, phase: Phase::Full, high_readings: 0, low_readings: 0 }
    }
}

impl Governor {
    pub fn state(&self) -> &'static str {
        match self.phase {
            Phase::Full => "full",
            Phase::Lowered => "lowered",
            Phase::Recovering => "recovering",
        }
    }

    /// Tells what has changed, and why.
    pub fn step(&mut self, settings: &Adaptive, floor: Parts, Reading { level, heading }: Reading) -> Option<String> {
        let (least, most) = (level.min(heading), level.max(heading));
        self.level = Some(level);
        self.high_readings = if least > settings.above { self.high_readings.saturating_add(1) } else { 0 };
        self.low_readings = if most < settings.below { self.low_readings.saturating_add(1) } else { 0 };
        let (factor, phase, relation, threshold) = if self.high_readings >= READINGS_TO_FALL {
            let midway = (settings.above + settings.below) / 2.0;
            ((midway / least).max(STEEPEST_FALL), Phase::Lowered, "above", settings.above)
        } else if self.low_readings >= READINGS_TO_CLIMB {
            let factor = 1.0 + (settings.below / most.max(f64::EPSILON) - 1.0) / 4.0;
            (factor.clamp(GENTLEST_CLIMB, STEEPEST_CLIMB), Phase::Recovering, "under", settings.below)
        } else {
            return None;
        };
        self.share = ((self.share.max(floor) as f64 * factor).ceil() as Parts).clamp(floor, WHOLE);
        let phase = if self.share == WHOLE { Phase::Full } else { phase };
        (std::mem::replace(&mut self.phase, phase) != phase).then(|| {
            let (signal, [level, threshold]) = (
                names::of(names::SIGNALS, settings.signal),
                [level, threshold].map(|value| settings.signal.describe(value)),
            );
            format!(
                "its rate is {}, at {}: {signal} is {level}, {relation} {threshold}",
                self.state(),
                describe_share(self.share)
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::controls::{Portion, Signal};

    const FLOOR: Parts = WHOLE / 20;
    const SETTINGS: Adaptive = Adaptive { signal: Signal::Cpu, above: 80.0, below: 68.0, floor: Portion::Share(FLOOR) };

    /// The share after each reading, and what was logged. Of the level, `inertia` stays at each step.
    fn run(steps: usize, inertia: f64, load: impl Fn(usize, f64) -> f64) -> (Vec<Parts>, Vec<String>) {
        let (mut governor, mut level, mut log) = (Governor::default(), 0.0, Vec::new());
        let step = |step| {
            let heading = load(step, governor.share as f64 / WHOLE as f64);
            level = inertia * level + (1.0 - inertia) * heading;
            log.extend(governor.step(&SETTINGS, FLOOR, Reading { level, heading }));
            governor.share
        };
        ((0..steps).map(step).collect(), log)
    }

    #[test]
    fn it_steps_down_to_the_floor_and_climbs_back_gradually() {
        let (shares, log) = run(100, 0.0, |step, _| if step < 30 { 100.0 } else { 5.0 });
        assert_eq!([shares[0], shares[15], shares[31], shares[70]], [WHOLE, FLOOR, FLOOR, WHOLE]);
        assert!(shares.windows(2).all(|pair| pair[1] <= pair[0] + pair[0] / 10 + 1));
        assert_eq!(log.len(), 3, "{log:?}");
        assert_eq!(log[0], "its rate is lowered, at 74%: cpu is 100%, above 80%");
    }

    #[test]
    fn a_spike_moves_nothing() {
        let (shares, log) = run(50, 0.0, |step, _| if step % 2 == 0 { 100.0 } else { 20.0 });
        assert!(log.is_empty() && shares.iter().all(|&share| share == WHOLE));
    }

    #[test]
    fn it_comes_to_rest_when_the_traffic_causes_the_load() {
        for (gain, inertia) in [90.0, 150.0, 400.0, 1000.0].into_iter().flat_map(|gain| [(gain, 0.0), (gain, 0.92)]) {
            let noise = |step: usize| (sluis_core::hash::mix(step as u64) % 7) as f64 - 3.0;
            let (shares, log) = run(600, inertia, |step, share| 10.0 + gain * share + noise(step));
            let load = 10.0 + gain * shares[599] as f64 / WHOLE as f64;
            assert!((64.0..84.0).contains(&load) && log.len() <= 2, "gain {gain}: {load}, {log:?}");
        }
    }
}
