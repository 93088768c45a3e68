#!/busybox sh
# The guest's first process. It runs one command inside the host's file tree, and powers off.
/busybox mkdir /bin /host
/busybox --install -s /bin
for module in /*.ko; do insmod "$module"; done

mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs devtmpfs /host/dev
mount -t tmpfs tmpfs /host/run
echo /modprobe >/host/proc/sys/kernel/modprobe
# Nothing creates this device's node on demand.
/modprobe tun
# The counted clock leaps ahead while the guest waits for the host, so fetch now what the tests use.
/modprobe --all veth ifb sch_fq sch_htb sch_tbf sch_netem sch_ingress cls_bpf cls_u32 act_mirred bridge
cat @PROGRAMS@ >/dev/null

chroot /host /usr/bin/env TMPDIR=/run @COMMAND@ </host/dev/null
printf '\n@EXIT_MARK@%d\n' $?
reboot -f
