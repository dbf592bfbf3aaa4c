"""Make the virtual environment for `make test-gpu` and `make bench-gpu`, with no network.

python -m tests.gpu.environment VENV WHEELS

It sees the packages of the Python that runs this, torch above all. `--system-site-packages` would
not do, since that Python may be in a virtual environment itself.
"""

import importlib.util
import pathlib
import subprocess
import sys
import sysconfig
import venv


def main(folder, wheels):
    pip = next(pathlib.Path(wheels).glob("pip-*.whl"), None)
    if pip is None:
        sys.exit(f"{wheels} has no wheels: run `make gpu-wheels` where there is a network")
    if importlib.util.find_spec("torch") is None:
        sys.exit(f"{sys.executable} has no torch: give PYTHON=one that has")
    venv.create(folder, clear=True, symlinks=True)
    packages = pathlib.Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    theirs = [each for each in sys.path[1:] if each.endswith(("site-packages", "dist-packages"))]
    # The name sorts last, so that an installed meshcore does not hide this checkout.
    (packages / "zz_outer.pth").write_text(
        "".join(f"import site; site.addsitedir({each!a})\n" for each in theirs)
    )
    install = [f"{folder}/bin/python", f"{pip}/pip", "--isolated", "install", "--quiet"]
    offline = ["--disable-pip-version-check", "--no-index", f"--find-links={wheels}"]
    sys.exit(subprocess.run([*install, *offline, "--editable", ".[test-gpu]"]).returncode)


if __name__ == "__main__":
    main(*sys.argv[1:])
