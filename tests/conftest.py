import gc
import os
import signal
import threading
import time
import uuid

import hypothesis
import pytest

from tests.quick import mark_slow_cases
from tests.support import marked_processes

GPU_RUN = bool(os.environ.get("MESHCORE_TEST_GPU"))  # by `make test-gpu`

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# A shell's background job starts with this ignored, as would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
# So too with these, and with nohup. A handler that does nothing is not passed on to a new program.
for inherited in (signal.SIGHUP, signal.SIGQUIT):
    if signal.getsignal(inherited) is signal.SIG_IGN:
        signal.signal(inherited, lambda *_: None)


@pytest.hookimpl(tryfirst=True)  # before -m and -k choose
def pytest_collection_modifyitems(items):
    mark_slow_cases(items)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """A full collection of pytest's own objects would stall a test for a third of a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["trio", "asyncio"])
def anyio_backend(request):
    return request.param


@pytest.fixture
def patient_last_word(monkeypatch):
    """On a busy machine, a store may take more than its 35 ms to say who is missing."""
    for module in ("store._client", "launch._rendezvous"):
        monkeypatch.setattr(f"meshcore.{module}.LAST_WORD", 20)


@pytest.fixture(autouse=True)
def nothing_is_left_behind(monkeypatch, tmp_path, tmp_path_factory):  # G1
    monkeypatch.setenv("MESHCORE_TEST_MARK", uuid.uuid4().hex)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path_factory.mktemp("run")))
    monkeypatch.delenv("MESHCORE_KEY", raising=False)
    if "MESHCORE_TEST_CONTROL_PLANE" not in os.environ:  # no test may find a real cluster
        monkeypatch.setenv("KUBECONFIG", os.devnull)
        monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    descriptors, threads = set(os.listdir("/proc/self/fd")), set(threading.enumerate())

    def leftovers():
        # trio and asyncio keep idle threads of their own, for looking up names.
        new = set(threading.enumerate()) - threads
        ours = [each for each in new if not each.name.startswith(("Trio", "asyncio", "pytest"))]
        extra = len(os.listdir("/proc/self/fd")) - len(descriptors)
        if os.path.exists("/dev/nvidiactl") and GPU_RUN:  # the real driver opens its own at will
            extra = 0
        return ours, max(extra, 0), marked_processes()

    yield
    give_up = time.monotonic() + 2
    while any(left := leftovers()) and time.monotonic() < give_up:
        gc.collect()
        time.sleep(0.02)
    assert left == ([], 0, [])


def pytest_sessionfinish(session):
    terminal = session.config.pluginmanager.get_plugin("terminalreporter")
    is_main = not hasattr(session.config, "workerinput")
    if GPU_RUN and is_main and not terminal.stats.get("passed"):
        terminal.write_line("\nno GPU test ran", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI") and not GPU_RUN:
        report.outcome = "failed"
        report.longrepr = f"a skipped test is a failure in CI: {report.longrepr}"
    return report
