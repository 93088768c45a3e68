//! New tables under a program that stays loaded.

use sluis::{interface::Interface, offline::simulation::Simulation, sys::programs::ProgramKind};
use sluis_lab::frames::Ip;

use crate::twin::{Twin, run_in_kernel};

#[test]
fn packets_see_new_tables_at_their_commit_and_never_before() {
    const KIND: ProgramKind = ProgramKind::TcIngress;
    let dropping = |port: u16| [format!("match = {{ dst-port = {port} }}; action = 'drop'")];
    let mut kernel = Twin::new(KIND, &dropping(1)).kernel;
    let dropped_ports = |program: &_| {
        let is_dropped = |&port: &u16| {
            run_in_kernel(program, Twin::frame(Ip::udp("10.0.0.1", "10.0.0.2", 9, port, 100).frame()), 1).is_none()
        };
        (1..=12).filter(is_dropped).collect::<Vec<_>>()
    };
    // Three times round all the banks.
    for port in 2..=12 {
        let policy = Twin::policy(KIND, "", &dropping(port));
        let mut compiled = Simulation::new(&policy, &[Interface::ethernet(1, "lo")]).compiled;
        compiled.features.has_virtual_clock = true;
        assert!(kernel.spec.fits(&compiled.tables()));

        drop(kernel.write_generation(&compiled.tables()).unwrap());
        assert_eq!(dropped_ports(kernel.program(KIND).unwrap()), [port - 1]);
        kernel.write_generation(&compiled.tables()).unwrap().commit();
        assert_eq!(dropped_ports(kernel.program(KIND).unwrap()), [port]);
    }
}
