//! What the kernel supports. Each answer comes from trying, not from its version.

use anyhow::Result;

use super::Finding;
use crate::{
    interface::Interface,
    offline::simulation::Simulation,
    store::user_files::parse_policy,
    sys::{
        features,
        hooks::HookKind,
        process::require_privilege,
        programs::{ProgramKind, Programs},
        system::kernel_release,
    },
};

/// It keeps the largest stages of the programs in.
const TRIAL_POLICY: &str = r#"[[rule]]
name = "trial"
interface = "trial"
direction = "egress"
match = { port = 53 }
per = "src"
cir = "1mbit"
exceed = "shape""#;

pub fn examine() -> Vec<Finding> {
    let release = kernel_release();
    let mut findings = vec![Finding::ok("version", format!("Linux {release}"))];
    if require_privilege().is_err() {
        findings.push(Finding::fail("privilege", "not root, so nothing could be tried", "run `sudo sluis doctor`"));
        return findings;
    }
    findings.push(match load_programs() {
        Ok(()) => Finding::ok("BPF", "the programs pass the verifier"),
        Err(error) => Finding::fail(
            "BPF",
            format!("{error:#}").lines().next().unwrap_or_default(),
            "use Linux 6.1 or later; a container needs the bpf system call and CAP_SYS_ADMIN",
        ),
    });
    if features::is_jit_off() {
        findings.push(Finding::note(
            "JIT",
            "off, so each packet costs several times more",
            "sysctl net.core.bpf_jit_enable=1",
        ));
    }
    findings.push(match HookKind::for_tc() {
        HookKind::Tcx => Finding::ok("TC hook", "TCX"),
        _ if features::has_clsact() => {
            Finding::ok("TC hook", "clsact; sluis needs filter priority 1 to be free or BPF")
        }
        _ => Finding::fail("TC hook", "neither TCX nor clsact", "install the modules sch_ingress and cls_bpf"),
    });
    findings.push(match (features::has_fq(), features::has_htb()) {
        (true, true) => Finding::ok("shaping", "on fq, or on HTB if asked"),
        (true, false) => Finding::ok("shaping", "on fq"),
        (false, true) => Finding::note(
            "shaping",
            "on HTB; there is no fq",
            "install the modules sch_fq and sch_prio to shape more than 8,192 keys",
        ),
        (false, false) => {
            Finding::note("shaping", "not possible", "install the modules sch_fq and sch_prio; policing works without")
        }
    });
    findings.push(match features::has_veth() {
        true => Finding::ok("veth", "there, so ingress can be shaped"),
        false => Finding::note("veth", "missing, so ingress can only be policed", "install the module veth"),
    });
    findings
}

fn load_programs() -> Result<()> {
    let trial = Simulation::new(&parse_policy(TRIAL_POLICY)?.policy, &[Interface::ethernet(1, "trial")]);
    let mut programs = Programs::new(&trial.compiled.tables(), None)?;
    [ProgramKind::TcIngress, ProgramKind::TcEgress, ProgramKind::Xdp]
        .into_iter()
        .try_for_each(|kind| programs.load(kind))
}
