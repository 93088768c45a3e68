#!/bin/bash
# The limits and the counters through an upgrade, a reboot and a power cut: three boots on one disk.
# The arguments are the folder of an unpacked systemd, the boot's name, and the released package.
# SLUIS_LAB_BINARY is the new package.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/machine.sh"

# The subscribers: all of ann's pings pass, three of bob's in each boot, and cid leaves before the upgrade.
readonly ANN=10.0.1.11 BOB=10.0.1.12 CID=10.0.1.13
readonly SHAPED=10.0.1.20 METRICS=10.0.1.9 FRAME_BYTES=98 CID_PINGS=7
readonly FLOODER=10.0.1.31 BLOCKED=10.0.1.32
readonly LEDGER=$DISK/ledger CANARY=$DISK/canary

# What the counters should hold, by what ping says that it sent.
ann_sent=0 bob_passed=0 bob_dropped=0

write_policy() {
    cat >"$ROOT/etc/sluis/policy.toml" <<EOF
[metrics]
listen = "$METRICS:9641"

[cluster]
redis = "redis://$FAR"

[[rule]]
name = "shaped"
interface = "near"
direction = "ingress"
match = { src = "$SHAPED" }
cir = "100kbit"
exceed = "shape"
max-delay = "2s"

[[rule]]
name = "shared"
interface = "near"
direction = "egress"
match = { protocol = "udp", dst-port = 9 }
cir = "10mbit"
scope = "cluster"

[[rule]]
name = "guard"
interface = "near"
direction = "ingress"
match = { src = "$FLOODER" }
per = "src"
cir = "5pps"
ban = { after = "1s", for = "1h" }

[[rule]]
name = "side"
interface = "side"
direction = "egress"
cir = "10mbit"
exceed = "shape"

[interface.side]
replace-qdisc = true

[subscribers]
file = "subscribers.csv"
interface = "near"

[plan.ample]
up = { cir = "1gbit" }

[plan.three]
up = { cir = "0.001pps", bc = "3pkt" }
EOF
}

write_subscribers() {
    printf '%s\n' id,plan,addresses "ann,ample,$ANN" "bob,three,$BOB" "$@" >"$ROOT/etc/sluis/subscribers.csv"
}

# From $1, with further options. A ping that loses packets fails, so the callers judge its report.
ping_from() { ping -n -W 3 -I "$@" "$NEAR" || true; }
number_before() { grep -oP "\\d+(?= $1)"; }
answered() { ping_from "$1" -q -c "$2" -i "${3:-0.02}" | number_before received; }

# Each ping is a frame up, and its answer one down.
row() { echo "$1,$2,$3,$(($3 * FRAME_BYTES)),0,0,$3,$(($3 * FRAME_BYTES)),$4,$(($4 * FRAME_BYTES))"; }
counters() { sluis subscribers | tail -n +2 | cut -d, -f1-10 | sort; }

counters_are_right() {
    is "$(counters)" "$(row ann ample "$ann_sent" 0 && row bob three "$bob_passed" "$bob_dropped" && row cid '' "$CID_PINGS" 0)"
}

# Ten frames of 10,000 bits take a second, and unshaped a few milliseconds.
is_shaped() {
    local report longest_ms
    report=$(ping_from "$SHAPED" -q -c 10 -l 10 -i 0.002 -s 1208 -S 100000)
    longest_ms=$(grep -oP '= [\d.]+/[\d.]+/\K\d+' <<<"$report")
    if ! grep -q ' 10 received' <<<"$report" || ((longest_ms < 500)); then echo "$report" && return 1; fi
}

expect_limits() {
    expect "$1: a plan limits its subscriber" is "$(answered "$BOB" 10)" 3
    expect "$1: and no other" is "$(answered "$ANN" 10)" 10
    expect "$1: ingress is shaped" is_shaped
    ((ann_sent += 10, bob_passed += 3, bob_dropped += 7))
}

faults() { sluis status --json | tr -d '\n' | grep -oP '"faults": *\[ *\K("(\\.|[^"\\])*"[, ]*)*' || true; }
has_no_fault() { says '"faults": *\[\]' sluis status --json; }
has_metrics() { (exec 3<>"/dev/tcp/$METRICS/9641" && printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3 && grep -q '^sluis_' <&3) 2>/dev/null; }
add_metrics_address() { ip -netns machine address add "$METRICS/32" dev near; }
has_ifb() { says sluis- ip -netns machine link show type ifb; }
keys_in_redis() { redis-cli -h "$FAR" dbsize; }
is_in_cluster() { (($(keys_in_redis) > 0)); }
members_in_redis() { redis-cli -h "$FAR" hkeys 'sluis:1:{default}:state' | grep '^member '; }
side_qdiscs() { tc -netns machine qdisc show dev side; }
is_banned_after_a_flood() { answered "$FLOODER" 50 >/dev/null && says "^$FLOODER " sluis bans; }
write_ledger() { declare -p "$@" | sed 's/^declare --//' >"$LEDGER" && sync; }

upgrade() {
    add_metrics_address
    ip address add "$FLOODER/24" dev far
    ip address add "$BLOCKED/24" dev far
    ip -netns machine link add side up type veth peer name side-peer
    tc -netns machine qdisc add dev side root handle 7: tbf rate 8mbit burst 32kb latency 50ms
    local own_qdiscs members
    own_qdiscs=$(side_qdiscs)
    boot
    install_package "$1"
    write_policy
    write_subscribers "cid,ample,$CID"
    systemctl start sluis
    expect_limits "released"
    expect "released: a third subscriber is served" is "$(answered "$CID" "$CID_PINGS")" "$CID_PINGS"
    write_subscribers
    systemctl reload sluis
    expect "released: the counters are right" counters_are_right

    expect "released: it shapes on an IFB device" has_ifb
    expect "released: it has replaced a qdisc" fails says tbf side_qdiscs
    expect "released: it bans a flood" eventually is_banned_after_a_flood
    sluis block "$BLOCKED" >/dev/null
    sluis set side --cir 7mbit >/dev/null
    expect "released: the node is in the cluster" eventually is_in_cluster
    members=$(members_in_redis)

    local pid source pings=()
    pid=$(main_pid)
    for source in "$ANN" "$BOB" "$SHAPED" "$FLOODER" "$BLOCKED"; do
        ping -n -i 0.02 -w 600 -I "$source" "$NEAR" >"/run/$source.log" &
        pings+=($!)
    done
    install_package "$SLUIS_LAB_BINARY"
    expect "upgrade: a new daemon runs" eventually has_restarted "$pid"
    expect "upgrade: it is the new program" test "$ROOT/usr/bin/sluis" -ef "/proc/$init/root/proc/$(main_pid)/exe"
    sleep 2
    expect "upgrade: the traffic lasted through it" kill -INT "${pings[@]}"
    wait "${pings[@]}" || true
    ((ann_sent += $(number_before 'packets transmitted' <"/run/$ANN.log")))
    ((bob_dropped += $(number_before 'packets transmitted' <"/run/$BOB.log")))
    expect "upgrade: the limit never lapsed" is "$(number_before received <"/run/$BOB.log")" 0
    expect "upgrade: nor did the ban" is "$(number_before received <"/run/$FLOODER.log")" 0
    expect "upgrade: nor the block" is "$(number_before received <"/run/$BLOCKED.log")" 0
    expect "upgrade: the ban is listed" says "^$FLOODER " sluis bans
    expect "upgrade: an override decides its rate" says 'CIR 7 Mbit/s' sluis status
    # The last answer may still have been on its way.
    for source in "$ANN" "$SHAPED"; do
        expect "upgrade: $source lost no packet" is "$(number_before received <"/run/$source.log")" \
            "$(grep -oP 'icmp_seq=\K\d+(?= ttl)' "/run/$source.log" | sort -n | tail -n 1)"
    done
    expect "upgrade: ingress is shaped" is_shaped
    expect "upgrade: the IFB device is gone" eventually fails has_ifb
    expect "upgrade: the counters are right, after $ann_sent pings" counters_are_right
    expect "upgrade: there is no fault" eventually has_no_fault
    expect "upgrade: the node is the same member of the cluster" is "$(members_in_redis)" "$members"

    # So late that only the save at the exit is likely to hold them.
    expect "upgrade: more traffic passes" is "$(answered "$ANN" 10)" 10
    ((ann_sent += 10))
    shut_down
    expect "shutdown: the node has left nothing in Redis" is "$(keys_in_redis)" 0
    expect "shutdown: the qdisc that the release replaced is back" is "$(side_qdiscs)" "$own_qdiscs"
    write_ledger ann_sent bob_passed bob_dropped
}

after_reboot() {
    boot
    expect "shutdown: the node logged that it left" says 'cluster: this node has left' journalctl -u sluis
    expect "reboot: the daemon runs" systemctl is-active --quiet sluis
    expect "reboot: the counters are right" counters_are_right
    expect "reboot: a fault shows that the metrics' address is not up" says metrics faults
    expect_limits "reboot"
    add_metrics_address
    expect "reboot: the metrics follow their address" eventually has_metrics
    expect "reboot: the fault goes" eventually has_no_fault

    # As a failed write leaves it. The ledger is written ahead, since a later sync would save the counters too.
    : >"$ROOT/etc/sluis/policy.toml"
    ((ann_sent += 50, ann_sent_last = 101))
    write_ledger ann_sent ann_sent_last bob_passed bob_dropped
    expect "power cut: traffic passes 30 s before it" is "$(answered "$ANN" 50)" 50
    expect "power cut: and until it" is "$(answered "$ANN" "$ann_sent_last" 0.3)" "$ann_sent_last"
    echo "never synced" >"$CANARY"
    cut_power
}

after_power_cut() {
    add_metrics_address
    boot
    expect "power cut: what was not synced is lost" test ! -s "$CANARY"
    expect "power cut: the daemon runs, though its policy file is empty" systemctl is-active --quiet sluis
    expect "power cut: a fault names that file" says policy.toml faults
    local kept
    kept=$(counters | grep '^ann,' | cut -d, -f7)
    expect "power cut: $kept pings are counted, of $ann_sent sent 30 s before it and $((ann_sent + ann_sent_last)) in all" \
        test "$kept" -ge "$ann_sent" -a "$kept" -le $((ann_sent + ann_sent_last))
    expect_limits "power cut"
    expect "power cut: the counters go on from there" is "$(counters | cut -d, -f1,7,9)" \
        "$(printf '%s\n' "ann,$((kept + 10)),0" "bob,$bob_passed,$bob_dropped" "cid,$CID_PINGS,0")"
}

mount_disk "$1"
connect
for address in "$ANN" "$BOB" "$CID" "$SHAPED"; do ip address add "$address/24" dev far; done
redis-server --bind "$FAR" --protected-mode no --save '' --dir /run >/dev/null &
# shellcheck source=/dev/null
[ ! -e "$LEDGER" ] || source "$LEDGER"

case $2 in
upgrade) upgrade "$3" ;;
after-reboot) after_reboot ;;
after-power-cut) after_power_cut ;;
*) exit 2 ;;
esac
