//! The time that the kernel reports for an attached program, through `BPF_PROG_TEST_RUN`.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
};

use aya::programs::{SchedClassifier, TcAttachType};
use sluis_lab::{blast::Frames, topology::Host};

use super::{contender::Contender, spread::Spread};

const ROUNDS: usize = 41;
const RUNS_PER_ROUND: usize = 2048;

/// `union bpf_attr`, in words.
type Request = [u64; 8];

/// Each run is one packet, from the next source. Returns the time above that of an empty program.
pub fn added_ns(contender: &mut Contender) -> Spread {
    let ifindex = contender.network.receiver.namespace.ifindex("rx0");
    let frames = &mut contender.blaster.frames;
    contender.network.receiver.namespace.enter(|| {
        let (_, attached) =
            SchedClassifier::query_tcx("rx0", TcAttachType::Ingress).expect("this needs TCX, so Linux 6.6");
        let (program, empty) = (attached[0].fd().unwrap(), empty_program());
        let mut round = || mean_ns(program.as_fd(), ifindex, frames) - mean_ns(empty.as_fd(), ifindex, frames);
        Spread::of((0..ROUNDS).map(|_| round()))
    })
}

fn mean_ns(program: BorrowedFd, ifindex: u32, frames: &mut Frames) -> f64 {
    const TEST_RUN: i32 = 10;
    const IFINDEX_WORD: usize = 10;
    let mut context = [0u32; 48];
    context[IFINDEX_WORD] = ifindex;
    let run = |_| {
        let frame = frames.make();
        let mut request = [
            program.as_raw_fd() as u64,
            frame.len() as u64,
            frame.as_ptr() as u64,
            0,
            1,
            size_of_val(&context) as u64,
            context.as_ptr() as u64,
            0,
        ];
        // SAFETY: the frame and the context are of the sizes given, and outlive the call.
        unsafe { bpf(TEST_RUN, &mut request) };
        // An interrupt is not the program's cost.
        (request[4] >> 32).min(2000)
    };
    (0..RUNS_PER_ROUND).map(run).sum::<u64>() as f64 / RUNS_PER_ROUND as f64
}

/// On the host's ingress, until its interface goes.
pub fn attach_empty_program(host: &Host) {
    const PROGRAM_ATTACH: i32 = 8;
    const TCX_INGRESS: u64 = 46;
    let (ifindex, program) = (host.namespace.ifindex(host.interface), empty_program());
    let mut request = [u64::from(ifindex) | (program.as_raw_fd() as u64) << 32, TCX_INGRESS, 0, 0, 0, 0, 0, 0];
    // SAFETY: the request holds no address.
    host.namespace.enter(|| unsafe { bpf(PROGRAM_ATTACH, &mut request) });
}

fn empty_program() -> OwnedFd {
    const PROGRAM_LOAD: i32 = 5;
    const SCHED_CLS: u64 = 3;
    // r0 = 0; exit
    let code = [0xb7u64, 0x95];
    let mut request =
        [SCHED_CLS | (code.len() as u64) << 32, code.as_ptr() as u64, c"GPL".as_ptr() as u64, 0, 0, 0, 0, 0];
    // SAFETY: the code and the licence outlive the call, which returns a new descriptor.
    unsafe { OwnedFd::from_raw_fd(bpf(PROGRAM_LOAD, &mut request)) }
}

/// # Safety
///
/// Every address in `request` must be valid for what `command` does with it.
unsafe fn bpf(command: i32, request: &mut Request) -> i32 {
    // SAFETY: the size is that of `request`, and the caller vouches for the addresses in it.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, request.as_mut_ptr(), size_of::<Request>()) };
    assert!(result >= 0, "{}", io::Error::last_os_error());
    result as i32
}
