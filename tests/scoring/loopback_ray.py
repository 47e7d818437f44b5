"""Runs a command beside a Ray cluster of two CPUs: `unshare ... python loopback_ray.py COMMAND`.

A starting Ray asks clouds' metadata services about its machine, so this refuses to run anywhere
but in a network namespace with nothing but loopback.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys

SIOCSIFFLAGS, IFF_UP = 0x8914, 1

if __name__ == "__main__":
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("this network has more than loopback")
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    if sys.argv[1:]:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        import ray

        cluster = ray.init(
            "local", num_cpus=2, include_dashboard=False, object_store_memory=200 << 20
        )
        os.environ["RAY_ADDRESS"] = cluster.address_info["address"]
        sys.exit(subprocess.run(sys.argv[1:]).returncode)
