//! A circuit breaker: closed, open, half-open, and closed again with a warm-up.

use std::collections::VecDeque;

use crate::{
    api::controls::BREAKER_STATES,
    policy::{
        controls::Breaker,
        throttle::{Parts, WHOLE},
    },
    units::{print, scale},
};

const WARM_UP_STEPS: u64 = 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Closed,
    Open {
        since_ns: u64,
    },
    HalfOpen {
        successes: usize,
    },
    WarmingUp {
        since_ns: u64,
    },
}

#[derive(Clone, Debug, Default)]
pub struct Circuit {
    pub phase: Phase,
    /// Whether each of the last probes failed.
    failures: VecDeque<bool>,
    /// For the last change; empty before the first.
    pub reason: String,
}

impl Circuit {
    pub fn state(&self) -> &'static str {
        BREAKER_STATES[match self.phase {
            Phase::Closed => 0,
            Phase::Open { .. } => 1,
            Phase::HalfOpen { .. } => 2,
            Phase::WarmingUp { .. } => 3,
        }]
    }

    pub fn is_closed(&self) -> bool {
        self.phase == Phase::Closed
    }

    pub fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open { .. })
    }

    /// Tells what has changed, and why.
    pub fn note_probe(&mut self, breaker: &Breaker, outcome: Result<(), String>, now_ns: u64) -> Option<String> {
        self.failures.push_front(outcome.is_err());
        self.failures.truncate(breaker.window);
        let (failed, open) = (self.failures.iter().filter(|&&failed| failed).count(), Phase::Open { since_ns: now_ns });
        match (self.phase, outcome) {
            (Phase::Closed | Phase::WarmingUp { .. }, Err(cause)) if failed >= breaker.failures => self.enter(
                open,
                format!("{failed} of the last {} failed: {cause}", print::counted(self.failures.len(), "probe")),
            ),
            (Phase::HalfOpen { .. }, Err(cause)) => self.enter(open, format!("a probe failed again: {cause}")),
            // No trickle goes to a service that is known to be down.
            (Phase::Open { since_ns }, Ok(())) if now_ns >= since_ns + breaker.open_for.as_nanos() as u64 => {
                self.enter(Phase::HalfOpen { successes: 0 }, "a probe succeeded".to_owned())
            }
            (Phase::HalfOpen { successes }, Ok(())) if successes + 1 >= breaker.successes => {
                self.failures.clear();
                self.enter(
                    Phase::WarmingUp { since_ns: now_ns },
                    format!("{} succeeded with a trickle", print::counted(successes + 1, "probe")),
                )
            }
            (Phase::HalfOpen { successes }, Ok(())) => {
                self.phase = Phase::HalfOpen { successes: successes + 1 };
                None
            }
            _ => None,
        }
    }

    pub fn advance(&mut self, breaker: &Breaker, now_ns: u64) -> Option<String> {
        let is_warm = matches!(self.phase, Phase::WarmingUp { since_ns } if now_ns >= since_ns + breaker.warm_up.as_nanos() as u64);
        is_warm.then(|| self.enter(Phase::Closed, "the warm-up is over".to_owned()))?
    }

    /// For a rule with that `fallback`. One that rejects instead keeps its rate for the connections that it has.
    pub fn share(&self, breaker: &Breaker, fallback: Option<Parts>, trickle: Parts, now_ns: u64) -> Parts {
        let trickle = trickle.max(fallback.unwrap_or(0));
        match self.phase {
            Phase::Closed => WHOLE,
            Phase::Open { .. } => fallback.unwrap_or(WHOLE),
            Phase::HalfOpen { .. } => trickle,
            Phase::WarmingUp { since_ns } => {
                let steps = scale(now_ns - since_ns, WARM_UP_STEPS, (breaker.warm_up.as_nanos() as u64).max(1));
                trickle + scale(WHOLE - trickle, steps.min(WARM_UP_STEPS), WARM_UP_STEPS)
            }
        }
    }

    fn enter(&mut self, phase: Phase, reason: String) -> Option<String> {
        (self.phase, self.reason) = (phase, reason);
        Some(format!("{}, since {}", self.state(), self.reason))
    }
}

#[cfg(test)]
mod tests {
    use sluis_core::meter::clock::NS_PER_S;

    use super::*;

    /// One probe a second, where `x` fails. After each: the state's first letter, and the share in percent.
    fn run(probes: &str) -> (String, Vec<u64>, Vec<String>) {
        let policy = crate::store::user_files::parse_policy("[breaker.db]\nprobe = 'tcp://db:5432'\nwarm-up = '4s'")
            .unwrap()
            .policy;
        let (breaker, mut circuit, mut run) =
            (&policy.breakers[0], Circuit::default(), (String::new(), Vec::new(), Vec::new()));
        for (now_ns, probe) in (0..).step_by(NS_PER_S as usize).zip(probes.chars()) {
            let outcome = if probe == 'x' { Err("refused".to_owned()) } else { Ok(()) };
            run.2.extend(
                circuit.note_probe(breaker, outcome, now_ns).into_iter().chain(circuit.advance(breaker, now_ns)),
            );
            run.0 += &circuit.state()[..1];
            run.1.push(circuit.share(breaker, Some(WHOLE / 100), breaker.trickle, now_ns) * 100 / WHOLE);
        }
        run
    }

    #[test]
    fn it_opens_trickles_warms_up_and_closes() {
        let (states, shares, log) = run(".xxxx.............");
        assert_eq!(states, "cccooooohhhwwwwccc");
        assert_eq!(shares[2..16], [100, 1, 1, 1, 1, 1, 10, 10, 10, 10, 32, 55, 77, 100]);
        assert_eq!(log.len(), 4);
        assert_eq!(log[0], "open, since 3 of the last 4 probes failed: refused");
    }

    #[test]
    fn rare_failures_do_not_open_it_but_frequent_ones_do() {
        assert_eq!(run("x..x...xx...x..").0, "c".repeat(15));
        assert_eq!(run("x.x.x").0, "cccco");
    }

    #[test]
    fn it_stays_open_while_probes_fail_and_opens_again_if_the_trickle_is_too_much() {
        let (states, _, log) = run("xxxxxxxxxxxx..x......");
        assert_eq!((states.as_str(), log.len()), ("ccoooooooooohhooooohh", 4));
    }
}
