//! The `bpf` commands that aya does not offer in the form we need: links by interface index, which
//! a rename cannot race, and changes to an array of maps from any thread.

use std::{
    ffi::CString,
    io,
    mem::{self, MaybeUninit},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use aya_obj::generated::{bpf_attach_type, bpf_attr, bpf_cmd, bpf_link_info, bpf_prog_info};

/// A program's tie to a hook. It lasts while it is pinned or open.
pub struct BpfLink(OwnedFd);

impl BpfLink {
    pub fn create(program: BorrowedFd, ifindex: u32, attach_type: bpf_attach_type, flags: u32) -> io::Result<Self> {
        let mut request = blank();
        request.link_create.__bindgen_anon_1.prog_fd = number(program);
        request.link_create.__bindgen_anon_2.target_ifindex = ifindex;
        request.link_create.attach_type = attach_type as u32;
        request.link_create.flags = flags;
        // SAFETY: the request holds no pointer, and the command returns a new descriptor.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(bpf(bpf_cmd::BPF_LINK_CREATE, &mut request)?) }))
    }

    pub fn from_pin(path: &Path) -> io::Result<Self> {
        open_pin(path).map(Self)
    }

    pub fn pin(&self, path: &Path) -> io::Result<()> {
        pin(self.0.as_fd(), path)
    }

    /// Atomic: each packet meets the old program or the new one.
    pub fn update(&self, program: BorrowedFd) -> io::Result<()> {
        let mut request = blank();
        request.link_update.link_fd = self.number();
        request.link_update.__bindgen_anon_1.new_prog_fd = number(program);
        // SAFETY: the request holds no pointer.
        unsafe { bpf(bpf_cmd::BPF_LINK_UPDATE, &mut request) }.map(drop)
    }

    /// Takes effect at once; removing the pin alone would take effect some time later.
    pub fn detach(&self) -> io::Result<()> {
        let mut request = blank();
        request.link_detach.link_fd = self.number();
        // SAFETY: the request holds no pointer.
        unsafe { bpf(bpf_cmd::BPF_LINK_DETACH, &mut request) }.map(drop)
    }

    /// `None` once someone has detached it, or its interface has gone.
    pub fn attached_program(&self) -> io::Result<Option<u32>> {
        let info = self.info()?;
        // SAFETY: any bits are valid there. The details of both a TCX and an XDP link start with the interface index.
        Ok((unsafe { info.__bindgen_anon_1.xdp.ifindex } != 0).then_some(info.prog_id))
    }

    fn info(&self) -> io::Result<bpf_link_info> {
        // SAFETY: this is the struct for a link.
        unsafe { info_of(self.0.as_fd()) }
    }

    fn number(&self) -> u32 {
        self.0.as_raw_fd() as u32
    }
}

pub fn open_pin(path: &Path) -> io::Result<OwnedFd> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let mut request = blank();
    request.__bindgen_anon_4.pathname = path.as_ptr() as u64;
    // SAFETY: `path` outlives the call, and the command returns a new descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(bpf(bpf_cmd::BPF_OBJ_GET, &mut request)?) })
}

pub fn pin(object: BorrowedFd, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let mut request = blank();
    request.__bindgen_anon_4.pathname = path.as_ptr() as u64;
    request.__bindgen_anon_4.bpf_fd = number(object);
    // SAFETY: `path` outlives the call.
    unsafe { bpf(bpf_cmd::BPF_OBJ_PIN, &mut request) }.map(drop)
}

pub fn program_id(program: BorrowedFd) -> io::Result<u32> {
    // SAFETY: this is the struct for a program, and the kernel follows no address in it while its counts are zero.
    unsafe { info_of::<bpf_prog_info>(program) }.map(|info| info.id)
}

/// The ids of the programs on a TCX hook, in running order.
pub fn tcx_programs(ifindex: u32, attach_type: bpf_attach_type) -> io::Result<Vec<u32>> {
    const BPF_MPROG_MAX: usize = 64;
    let mut ids = [0u32; BPF_MPROG_MAX];
    let mut request = blank();
    request.query.__bindgen_anon_1.target_ifindex = ifindex;
    request.query.attach_type = attach_type as u32;
    request.query.prog_ids = ids.as_mut_ptr() as u64;
    request.query.__bindgen_anon_2.count = ids.len() as u32;
    // SAFETY: the kernel writes at most `count` ids to the array, which outlives the call.
    unsafe { bpf(bpf_cmd::BPF_PROG_QUERY, &mut request) }?;
    Ok(ids.into_iter().take_while(|&id| id != 0).collect())
}

/// Empty if it has none, or has gone.
pub fn program_name(id: u32) -> String {
    let mut request = blank();
    request.__bindgen_anon_6.__bindgen_anon_1.prog_id = id;
    // SAFETY: the request holds no pointer, and the command returns a new descriptor.
    let program =
        unsafe { bpf(bpf_cmd::BPF_PROG_GET_FD_BY_ID, &mut request).map(|number| OwnedFd::from_raw_fd(number)) };
    // SAFETY: the struct holds only integers, and the kernel follows no address in it while its counts are zero.
    let info = program.and_then(|program| unsafe { info_of::<bpf_prog_info>(program.as_fd()) });
    info.map(|info| info.name.iter().take_while(|&&byte| byte != 0).map(|&byte| byte as u8 as char).collect())
        .unwrap_or_default()
}

/// # Safety
///
/// `Info` must be the kernel's struct for this kind of object.
unsafe fn info_of<Info>(object: BorrowedFd) -> io::Result<Info> {
    let (mut info, mut request) = (MaybeUninit::<Info>::zeroed(), blank());
    request.info.bpf_fd = number(object);
    request.info.info_len = size_of::<Info>() as u32;
    request.info.info = info.as_mut_ptr() as u64;
    // SAFETY: the kernel writes at most `info_len` bytes to `info`, whose integers are valid with any bits.
    unsafe { bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, &mut request).map(|_| info.assume_init()) }
}

/// Puts each map into the array of maps `outer`, at its index.
pub fn insert_maps(outer: BorrowedFd, maps: &[(u32, BorrowedFd)]) -> io::Result<()> {
    let (indexes, descriptors): (Vec<u32>, Vec<u32>) = maps.iter().map(|&(index, map)| (index, number(map))).unzip();
    let mut request = blank();
    request.batch.map_fd = number(outer);
    request.batch.keys = indexes.as_ptr() as u64;
    request.batch.values = descriptors.as_ptr() as u64;
    request.batch.count = maps.len() as u32;
    // SAFETY: both vectors hold `count` four-byte items, as the map's keys and values are, and outlive the call.
    unsafe { bpf(bpf_cmd::BPF_MAP_UPDATE_BATCH, &mut request) }.map(drop)
}

/// Empties one place in the array of maps `outer`.
pub fn remove_map(outer: BorrowedFd, index: u32) -> io::Result<()> {
    let mut request = blank();
    request.__bindgen_anon_2.map_fd = number(outer);
    request.__bindgen_anon_2.key = &raw const index as u64;
    // SAFETY: the key is four bytes, as the map's are, and outlives the call.
    unsafe { bpf(bpf_cmd::BPF_MAP_DELETE_ELEM, &mut request) }.map(drop)
}

fn number(descriptor: BorrowedFd) -> u32 {
    descriptor.as_raw_fd() as u32
}

fn blank() -> bpf_attr {
    // SAFETY: the union holds only integers, for which zero is valid.
    unsafe { mem::zeroed() }
}

/// # Safety
///
/// Every address in `request` must be valid for what `command` does with it.
unsafe fn bpf(command: bpf_cmd, request: &mut bpf_attr) -> io::Result<i32> {
    // SAFETY: the size is that of `request`, and the caller vouches for the addresses in it.
    match unsafe { libc::syscall(libc::SYS_bpf, command as libc::c_int, &raw mut *request, size_of::<bpf_attr>()) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}
