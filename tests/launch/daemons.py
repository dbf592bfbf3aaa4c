"""Starting the programs of a cluster, and waiting for them."""

import contextlib
import socket
import subprocess
import time


@contextlib.contextmanager
def daemon(*command, **options):
    quiet = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), **quiet | options) as process:
        try:
            yield process
        finally:
            process.terminate()


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


def soon(condition):
    give_up = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.05)


def is_listening(host, port):
    with socket.socket() as sock:
        return sock.connect_ex((host, port)) == 0
