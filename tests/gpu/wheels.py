"""`make gpu-wheels`: all that `make test-gpu` and `make bench-gpu` need besides torch.

python -m tests.gpu.wheels FOLDER [the other machine's version of Python]
"""

import pathlib
import platform
import re
import subprocess
import sys
import tempfile
import tomllib
import zipfile

ROOT = pathlib.Path(__file__).parents[2]
LIMIT = 64 << 20
GLIBC = range(17, 29)  # as old as torch's own wheels allow
UNUSED = re.compile(r"libucx/(bin/|include/|.*\.l?a$|.*perftest)")


def requirements():
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = config["project"]["optional-dependencies"]
    tests = [each for each in extras["test-gpu"] if not each.startswith("meshcore-actors")]
    build = [*config["build-system"]["requires"], "editables", "pip"]
    return [*config["project"]["dependencies"], *extras["ucx"], *tests, *build]


def trim(wheel):
    """UCX's tools and static libraries are half of its size."""
    with tempfile.TemporaryDirectory(dir=wheel.parent) as scratch:
        whole = wheel.rename(pathlib.Path(scratch) / wheel.name)
        with zipfile.ZipFile(whole) as old, zipfile.ZipFile(wheel, "w") as new:
            for member in old.infolist():
                if not UNUSED.match(member.filename):
                    new.writestr(member, old.read(member))


def main(folder, python=f"{sys.version_info.major}.{sys.version_info.minor}"):
    folder, machine = pathlib.Path(folder), platform.machine()
    for stale in folder.glob("*.whl"):
        stale.unlink()
    platforms = [f"manylinux_2_{minor}_{machine}" for minor in GLIBC] + [f"manylinux2014_{machine}"]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check"]
    command += ["--only-binary=:all:", f"--python-version={python}", f"--dest={folder}"]
    command += [f"--platform={each}" for each in platforms]
    subprocess.run([*command, f"--constraint={ROOT}/constraints.txt", *requirements()], check=True)
    trim(next(folder.glob("libucx*.whl")))
    size = sum(wheel.stat().st_size for wheel in folder.glob("*.whl"))
    print(f"{folder} has {size / 2**20:.0f} MiB of wheels for Python {python} on {machine}")
    if size > LIMIT:
        sys.exit(f"that is past the limit of {LIMIT >> 20} MiB")


if __name__ == "__main__":
    main(*sys.argv[1:])
