#!/bin/bash
# Has the binary in SLUIS_LAB_BINARY police a veth pair. `cargo xtask dist --trial` runs this in namespaces of its own.
set -euo pipefail
[ "$PPID" = 1 ] || { echo "run this with: cargo xtask dist --trial" >&2; exit 2; }
mount -t tmpfs tmpfs /run

ip netns add peer
ip link add near up type veth peer name far netns peer
ip address add 10.0.1.1/24 dev near
ip -netns peer address add 10.0.1.2/24 dev far
ip -netns peer link set far up

answered() { (ping -qn -c 20 -i 0.01 -W 1 10.0.1.2 || true) | grep -oP '\d+(?= received)'; }

"$SLUIS_LAB_BINARY" limit near --egress 0.01pps >/dev/null
limited=$(answered)
"$SLUIS_LAB_BINARY" off >/dev/null
free=$(answered)
echo "of 20 pings, $limited passed the limit, and $free without it"
[ "$limited" -le 2 ] && [ "$free" = 20 ]
