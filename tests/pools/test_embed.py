"""docs/examples/embed.py, with a real model."""

import os
import re
import signal
import subprocess
import sys

import numpy
import pyarrow.parquet
import pytest

from tests.support import ROOT, marked_processes

EMBED = [sys.executable, ROOT / "docs/examples/embed.py"]


@pytest.mark.heavy
@pytest.mark.timeout(400)
def test_a_worker_that_is_killed_half_way_changes_nothing_in_the_file(tmp_path):
    lines = ["\ufeffThe cat sat.", "", "A kitten was sitting.", "Interest rates rose."]
    (tmp_path / "a.txt").write_bytes("\r\n".join(lines).encode())
    (tmp_path / "b.txt").write_text("".join(f"{'word ' * (n % 40)}{n}\n" for n in range(800)))
    command = [*EMBED, "a.txt", "b.txt", "--workers", "2", "--output"]
    subprocess.run([*command, "calm.parquet"], cwd=tmp_path, check=True)
    with subprocess.Popen(
        [*command, "killed.parquet"], cwd=tmp_path, stderr=subprocess.PIPE, text=True
    ) as job:
        next(line for line in job.stderr if re.match(r" [3-7]\d%", line))
        os.kill(
            next(pid for pid, name in marked_processes() if name == "meshcore-worker"),
            signal.SIGKILL,
        )
        assert "restarting: Embedder" in job.stderr.read()
    assert job.returncode == 0
    assert (tmp_path / "killed.parquet").read_bytes() == (tmp_path / "calm.parquet").read_bytes()

    table = pyarrow.parquet.read_table(tmp_path / "calm.parquet")
    assert len(table) == 803 and table["line"][:4].to_pylist() == [1, 3, 4, 1]
    assert table["text"][0].as_py() == "The cat sat."
    cat, kitten, rates = numpy.array(table["embedding"][:3].to_pylist())
    assert cat @ cat == pytest.approx(1) and cat @ kitten > 0.5 > cat @ rates


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "args", "words"),
    [
        ("été".encode("latin-1"), [], "'a.txt' is not UTF-8 text"),
        ("wide".encode("utf-16-le"), [], "line 1 has a NUL byte"),
        (b"\r\n \n", [], "there is no line to embed"),
        (b"text", ["absent"], "'absent' is not a file"),
        (b"text", ["-o", "a.txt"], "both an input and the output"),
    ],
)
def test_it_names_what_it_cannot_read_and_writes_nothing(tmp_path, data, args, words):
    (tmp_path / "a.txt").write_bytes(data)
    done = subprocess.run([*EMBED, "a.txt", *args], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and words in done.stderr
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [data]
