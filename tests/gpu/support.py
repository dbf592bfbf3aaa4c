"""What the GPU tests share."""

import subprocess

import numpy as np

import meshcore
from meshcore._native.cuda import Device
from meshcore.launch import Local
from tests.gpu import arrays
from tests.support import ROOT, cuda_headers

ROUTES = {
    "cuda_ipc": {},
    "link": {"launcher": Local(2)},
    "ucx": {"config": meshcore.Config(bulk="ucx", encrypt=False)},
}
_mapped = []


def build_standin(folder):
    library, sources = folder / "libcuda.so.1", (ROOT / "native/standin").glob("*.c")
    flags = ["-shared", "-fPIC", "-O1", "-Wall", "-Werror", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["cc", *flags, f"-I{cuda_headers()}", *sources, "-o", library], check=True)
    library.with_name("libnvidia-ml.so.1").symlink_to(library)
    return folder


def download(_, array):
    return set(np.flatnonzero(np.bincount(array.numpy().ravel())).tolist())


def live(_=None):
    """How many allocations, mappings and events the stand-in has for this process.

    A real driver does not say, so there it is how many mappings `watch_mappings` has seen opened.
    """
    arrays.empty_cache()
    return arrays.standin("live") if arrays.is_standin() else len(_mapped)


def watch_mappings(monkeypatch):
    def opening(device, handle):
        _mapped.append(address := open(device, handle))
        return address

    def closing(device, address):
        close(device, address)
        _mapped.remove(address)

    open, close = Device.open, Device.close
    monkeypatch.setattr(Device, "open", opening)
    monkeypatch.setattr(Device, "close", closing)


def used(_=None):
    arrays.empty_cache()
    return arrays.standin("used")


class Stage(meshcore.Actor):
    """Its device and stream are current on its own thread only."""

    def __init__(self, device=0):
        arrays.set_device(device)
        self.stream = arrays.using(device, arrays.Stream())
        self.stream.__enter__()

    @meshcore.endpoint
    def run(self, fn, *args):
        return fn(self, *args)

    @meshcore.endpoint
    def look(self, array):
        return array.device, download(self, array)


def late(number, size=1 << 20):
    """An array that the current stream will fill only in a while."""
    array = arrays.empty(size)
    array.fill(0).numpy()
    arrays.keep_busy(0.05)
    return array.fill(number)
