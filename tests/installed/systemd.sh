#!/bin/bash
# Installs the package in SLUIS_LAB_BINARY under a real systemd. `cargo xtask dist --trial` runs this
# in QEMU, with the folder of an unpacked systemd as its argument.
set -euo pipefail
[ "${SLUIS_LAB_EMULATED:-}" = 1 ] || { echo "run this with: cargo xtask dist --trial" >&2; exit 2; }

boot() {
    mkdir /run/{root,changes,work}
    mount -t overlay overlay -o lowerdir=/,upperdir=/run/changes,workdir=/run/work /run/root
    tar -C "$1" --exclude=./usr/share -c . | tar -C /run/root -x --keep-directory-symlink
    mount --bind /dev /run/root/dev
    mount -t sysfs sysfs /run/root/sys
    cp "$SLUIS_LAB_BINARY" /run/root/sluis.deb
    cp "$0" /run/root/trial.sh
    # None of the host's services, disks or policies.
    rm -rf /run/root/etc/{systemd/system/*,fstab,sluis}
    printf '%s\n' '[Unit]' SuccessAction=exit-force FailureAction=exit-force '[Service]' 'ExecStart=/bin/bash /trial.sh inside' \
        Environment=SLUIS_LAB_EMULATED=1 StandardOutput=file:/trial.log >/run/root/etc/systemd/system/trial.service
    container=other timeout 1200 unshare --pid --net --fork --kill-child \
        chroot /run/root /lib/systemd/systemd --unit=trial.service --show-status=no --log-level=warning || true
    cat /run/root/trial.log
    grep -q '^all is well' /run/root/trial.log
}

expect() {
    local what=$1
    shift
    "$@" || { echo "FAILED: $what"; journalctl --no-pager -u sluis | tail -n 20; exit 1; }
    echo "ok: $what"
}

answered() { (ping -qn -c 10 -i 0.05 -W 1 10.0.1.2 || true) | grep -oP '\d+(?= received)'; }
passes() { [ "$(answered)" = "$1" ]; }
fails() { ! "$@" 2>/dev/null; }
main_pid() { systemctl show --property=MainPID --value sluis; }
has_restarted() { systemctl is-active --quiet sluis && [ "$(main_pid)" != "$1" ]; }
eventually() { for _ in $(seq 240); do "$@" && return; sleep 0.5; done; return 1; }
says() { "${@:2}" | grep -- "$1" >/dev/null; }
install_package() { dpkg --force-depends --no-triggers --install /sluis.deb; }

# Three pings fit, and no more for minutes. The shaper needs an IFB device and a qdisc.
write_policy() {
    printf '%s\n' '[[rule]]' 'name = "ping"' 'interface = "near"' 'direction = "egress"' 'match = { protocol = "icmp" }' \
        "cir = '$1'" 'bc = "3pkt"' '[[rule]]' 'name = "rest"' 'interface = "near"' 'direction = "ingress"' 'cir = "10mbit"' \
        'exceed = "shape"' >/etc/sluis/policy.toml
}

inside() {
    ip netns add peer
    ip link add near up type veth peer name far netns peer
    ip address add 10.0.1.1/24 dev near
    ip -netns peer address add 10.0.1.2/24 dev far
    ip -netns peer link set far up

    # The host may have it.
    [ ! -e /var/lib/dpkg/info/sluis.list ] || dpkg --no-triggers --purge sluis
    install_package >/dev/null
    systemctl start sluis
    expect "the unit is enabled" systemctl is-enabled --quiet sluis
    expect "with no policy it does not run" fails systemctl is-active --quiet sluis
    expect "nothing is limited" passes 10

    write_policy 0.001pps
    systemctl start sluis
    expect "the policy is in force once the start returns" passes 3
    expect "it has two capabilities" says 'CapEff:.0*201000$' cat "/proc/$(main_pid)/status"
    expect "it logs to the journal" eventually says 'the policy is in force' journalctl -u sluis _TRANSPORT=journal
    local pid stamp
    stamp=$(systemctl show --property=WatchdogTimestampMonotonic sluis)
    expect "it feeds the watchdog" eventually fails says "$stamp" systemctl show --property=WatchdogTimestampMonotonic sluis

    write_policy 0.002pps
    systemctl reload sluis
    expect "a reload applies" says 'CIR 0.002 pps' sluis status
    write_policy fast
    expect "a bad reload fails" fails systemctl reload sluis
    write_policy 0.001pps
    systemctl reload sluis

    # A fresh bucket would pass three more.
    for step in "systemctl restart sluis" "systemctl kill --signal=KILL sluis" install_package; do
        pid=$(main_pid)
        $step >/dev/null
        expect "$step: a new daemon runs" eventually has_restarted "$pid"
        expect "$step: the bucket is still empty" passes 0
    done

    systemctl stop sluis
    expect "a stop removes the limits" passes 10
    systemctl start sluis
    dpkg --no-triggers --remove sluis >/dev/null 2>&1
    expect "so does removing the package" passes 10
    echo "all is well"
}

if [ "$1" = inside ]; then inside; else boot "$1"; fi
