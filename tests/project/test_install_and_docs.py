import collections
import os
import re
import subprocess
import sys
import sysconfig

import pytest

from tests.bench import chart
from tests.cli.support import eventually
from tests.manual import PAGES, blocks, check_prints
from tests.support import ROOT, program


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


GUIDES = {"README", "tutorial", "from-monarch", "from-ray"}


def programs():
    """A guide's first is quick. The other pages are about features that have their own tests."""
    for page in PAGES:
        for number, code in enumerate(blocks(page, "python")):
            is_quick = page.stem in GUIDES and number == 0
            marks = [pytest.mark.heavy] if "import torch" in code else [pytest.mark.slow]
            yield pytest.param(code, id=page.stem, marks=[] if is_quick else marks)


@pytest.mark.parametrize("code", list(programs()))
def test_the_programs_in_the_docs_print_what_they_say(tmp_path, code):
    (tmp_path / "example.py").write_text(code)
    check_prints(code, run(sys.executable, "-W", "error", tmp_path / "example.py"))


def test_the_chart_is_that_of_the_performance_page():
    assert "".join(chart.draw()) == chart.PICTURE.read_text()


@pytest.mark.slow
def test_why_says_of_the_guides_program_what_the_guide_says(tmp_path):
    def outline(text):
        return re.sub(r"unix:\S+|for [\d.]+ s|on \S+ \(pid \d+\)|\".*\"", "_", text).splitlines()

    page = ROOT / "docs/guides/hangs.md"
    (shown,) = re.findall(r"(?s)\$ meshcore why\n(.*?)```", page.read_text())
    with program(tmp_path, blocks(page, "python")[0], 600) as owner:
        look = [sys.executable, "-m", "meshcore", "why", str(owner.pid)]
        eventually(
            lambda: subprocess.run(look, capture_output=True, text=True).stdout,
            lambda said: outline(said.replace("program0", "stuck")) == outline(shown),
        )


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_install_runs_the_readmes_example(tmp_path, source):
    if source == "wheel":
        run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
        (requirement,) = tmp_path.glob("meshcore_actors-*.whl")
    else:
        requirement = f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", requirement)

    code = blocks(ROOT / "README.md", "python")[0]
    (tmp_path / "example.py").write_text(code)
    check_prints(code, run(python, "example.py", cwd=tmp_path))
    assert list(tmp_path.glob("venv/lib/*/site-packages/meshcore/py.typed"))


WORD_COUNT = [sys.executable, ROOT / "docs/examples/word_count.py"]


def counts_in(output):
    rows = (line.split() for line in output.splitlines())
    return {word: int(count.replace(",", "")) for count, word in rows}


def test_word_count_agrees_with_a_serial_count():
    folder = os.path.join(sysconfig.get_path("stdlib"), "asyncio")
    paths = [os.path.join(folder, name) for name in os.listdir(folder) if name.endswith(".py")]
    serial = collections.Counter()
    for path in paths:
        with open(path, encoding="utf-8") as file:
            spaced = "".join(c if c.isalpha() or c == "'" else " " for c in file.read().lower())
        serial.update(filter(None, (word.strip("'") for word in spaced.replace("''", " ").split())))
    assert counts_in(run(*WORD_COUNT, "--top", 10**6, *paths)) == serial


@pytest.mark.slow
def test_word_count_reads_text_as_people_save_it_and_names_what_it_cannot(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeffDon\u2019t\r\n\r\nE\u0301TÉ don't हिंदी".encode())
    log = "\x1b]0;a title\a\x1b[1;31mok\x1b(B\x1b[m "
    log += "\x1b]8;;file:x\x1b\\o\u00adk\x1b]8;;\x1b\\ \ufb01n\u2122"
    (tmp_path / "log.txt").write_bytes(log.encode())
    (tmp_path / "empty.txt").write_bytes(b"")
    (tmp_path / "latin.txt").write_bytes("été".encode("latin-1"))
    (tmp_path / "wide.txt").write_bytes("wide".encode("utf-16-le"))
    done = subprocess.run([*WORD_COUNT, tmp_path], capture_output=True, text=True)
    counts = {"don't": 2, "été": 1, "हिंदी": 1, "ok": 2, "fin": 1}
    assert (counts_in(done.stdout), done.returncode) == (counts, 1)
    assert re.findall(r"'.*/(\w+).txt': it is not UTF-8", done.stderr) == ["latin", "wide"]
    assert "5/5 files" in done.stderr
    done = subprocess.run([*WORD_COUNT, tmp_path / "absent"], capture_output=True, text=True)
    assert "absent' is not a file or a folder" in done.stderr


@pytest.mark.slow
def test_train_epochs_finds_the_true_weights():
    *epochs, steps, weights = run(
        sys.executable, ROOT / "docs/examples/train_epochs.py"
    ).splitlines()
    losses = [float(line.split()[-1]) for line in epochs]
    assert len(losses) == 5 and losses == sorted(losses, reverse=True) and losses[-1] < 0.011
    assert steps == "steps: 315 315 315 315"  # 254 batches, of which 2 are dropped
    assert list(map(float, weights.split()[1:])) == pytest.approx([2, -3, 0.5], abs=0.02)
