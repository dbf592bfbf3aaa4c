"""Hosts in network namespaces, on a bridge in a namespace that the calling thread moves into."""

import contextlib
import ctypes
import os
import subprocess

_NEW_NETWORK = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def ip(commands, host=None):
    where = ["-n", host] if host else []
    subprocess.run(["ip", *where, "-batch", "-"], input="\n".join(commands), text=True, check=True)


@contextlib.contextmanager
def network(size):
    """Gives each host's name and IPv4 address. The caller is at 10.77.0.1, and fd77::1.

    Every one of them lists first a bridge that leads nowhere, and has the same address on all.
    """
    decoy = ["link add docker0 type bridge", "addr add 172.17.0.1/16 dev docker0"]
    decoy += ["link set docker0 up", "link set lo up"]

    def addresses(device, number):
        yield f"addr add 10.77.0.{number}/24 dev {device}"
        yield f"addr add fd77::{number}/64 dev {device} nodad"
        yield f"link set {device} up"

    with contextlib.ExitStack() as stack:
        home = stack.enter_context(open("/proc/thread-self/ns/net"))
        assert _libc.unshare(_NEW_NETWORK) == 0, os.strerror(ctypes.get_errno())
        stack.callback(_libc.setns, home.fileno(), _NEW_NETWORK)
        ip([*decoy, "link add hub type bridge", *addresses("hub", 1)])
        hosts = {f"mc{os.urandom(3).hex()}-{at}": f"10.77.0.{at + 2}" for at in range(size)}
        for at, host in enumerate(hosts):
            ip([f"netns add {host}"])
            stack.callback(ip, [f"netns delete {host}"])
            ip(decoy, host)
            ip(
                [
                    f"link add to{at} type veth peer eth0 netns {host}",
                    f"link set to{at} master hub up",
                ]
            )
            ip(addresses("eth0", at + 2), host)
        yield hosts


@contextlib.contextmanager
def cut_off(host):
    nft = ["ip", "netns", "exec", host, "nft"]
    chains = [
        f'chain {way} {{ type filter hook {way} priority 0; {side}ifname "eth0" drop; }}\n'
        for way, side in [("input", "i"), ("output", "o")]
    ]
    subprocess.run([*nft, f"table inet cut {{\n{''.join(chains)}}}"], check=True)
    try:
        yield
    finally:
        subprocess.run([*nft, "delete table inet cut"], check=True)


def throttle(hosts, megabits):
    """Each host's link in both directions, and what the caller sends."""
    limit = ["root", "tbf", "rate", f"{megabits}mbit", "burst", "256kb", "latency", "50ms"]
    subprocess.run(["tc", "qdisc", "add", "dev", "hub", *limit], check=True)
    for at, host in enumerate(hosts):
        subprocess.run(["tc", "-n", host, "qdisc", "add", "dev", "eth0", *limit], check=True)
        subprocess.run(["tc", "qdisc", "add", "dev", f"to{at}", *limit], check=True)
