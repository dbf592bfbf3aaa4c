import gc
import weakref

import numpy as np
import pytest

from meshcore._native import dlpack
from native import build
from native.check_layout import disagreements
from tests.support import cuda_headers, package_folder

HEADERS = [
    pytest.param("libc.h", "sys/mman.h", lambda: "/usr/include", id="libc"),
    pytest.param("cuda.h", "cuda.h", cuda_headers, id="cuda"),
    pytest.param("ucx.h", "ucp/api/ucp.h", lambda: package_folder("libucx") / "include", id="ucx"),
    pytest.param(
        "ucx.h",
        "ucp/api/ucp.h",
        lambda: "/usr/include",
        id="the system's ucx",
        marks=pytest.mark.heavy,
    ),
    pytest.param(
        "dlpack.h",
        "ATen/dlpack.h",
        lambda: package_folder("torch") / "include",
        id="dlpack",
        marks=pytest.mark.heavy,
    ),
]


@pytest.mark.parametrize(("ours", "theirs", "include"), HEADERS)
def test_the_declarations_agree_with_the_real_headers(ours, theirs, include):
    assert disagreements((build.DECLARATIONS / ours).read_text(), theirs, include()) == ""


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("typedef int8_t ucs_status_t", "typedef int ucs_status_t"),
        ("UCP_FEATURE_WAKEUP 16", "UCP_FEATURE_WAKEUP 8"),
        ("    void *reply_buffer;\n", ""),
        ("ucp_worker_h worker, int *fd", "ucp_worker_h worker, long *fd"),
        ("ucp_worker_arm(", "ucp_worker_leg("),
    ],
)
def test_a_wrong_declaration_is_caught(right, wrong):
    declarations = (build.DECLARATIONS / "ucx.h").read_text().replace(right, wrong)
    assert disagreements(declarations, "ucp/api/ucp.h", package_folder("libucx") / "include")


def test_the_committed_module_is_made_from_the_declarations():
    assert build.OUTPUT.read_text() == build.generate()


@pytest.mark.parametrize("version", [None, (1, 0)])
def test_a_capsule_is_read_whether_legacy_or_versioned(version):
    array = np.arange(24, dtype="i2").reshape(4, 6)[1:, ::2]
    tensor = dlpack.read(array.__dlpack__(max_version=version))
    assert tensor == dlpack.Tensor(array.ctypes.data, (1, 0), (0, 16, 1), (3, 3), (6, 2))


def test_an_offer_holds_its_owner_for_as_long_as_the_array_made_of_it():  # G11
    owner = np.arange(12.0).reshape(3, 4).T.copy(order="K")
    alive = weakref.ref(owner)
    view = np.from_dlpack(dlpack.Offer(dlpack.read(owner.__dlpack__()), owner))
    del owner
    gc.collect()
    assert (view.tolist(), view.strides) == (alive().tolist(), alive().strides)
    with pytest.raises(ZeroDivisionError):  # it dies while an exception is unwinding
        [view, (view := None), 1 / 0]
    assert alive() is None


@pytest.mark.heavy
def test_torch_takes_an_offer_of_bfloat16():
    import torch

    owner = torch.arange(12, dtype=torch.bfloat16).reshape(3, 4)[:, 1:]
    view = torch.from_dlpack(dlpack.Offer(dlpack.read(owner.__dlpack__()), owner))
    assert torch.equal(view, owner) and view.data_ptr() == owner.data_ptr()
