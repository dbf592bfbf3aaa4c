import re

import pytest

from tests.cli.support import command


def verdict(out, name):
    return re.search(rf"(?m)^{name} +(\w+)", out)[1]


def test_it_tries_each_path_that_is_there():
    out = command("doctor")
    assert {verdict(out, name) for name in ["messages", "TCP", "shared memory", "UCX"]} == {"ok"}
    assert {verdict(out, name) for name in ["kernel", "limits", "key"]} == {"ok"}
    assert verdict(out, "Kubernetes") == verdict(out, "join") == "missing"
    assert re.search(r"meshcore \d.*Python 3.*trio \d", out)
    assert re.search(r"transports on loopback: .*\btcp\b", out)


@pytest.mark.slow
def test_what_is_missing_is_no_failure_and_it_says_how_to_get_it():
    out = command("doctor", env={"MESHCORE_UCX_LIBRARY": "/nowhere", "CUDA_VISIBLE_DEVICES": ""})
    assert verdict(out, "UCX") == verdict(out, "CUDA") == "missing"
    assert "[ucx] extra" in out and "driver" in out


@pytest.mark.slow
def test_a_path_that_is_there_and_does_not_work_is_a_failure():
    out = command("doctor", env={"UCX_TLS": "nonsense"}, code=1)
    assert (verdict(out, "UCX"), verdict(out, "shared memory")) == ("FAILED", "ok")
