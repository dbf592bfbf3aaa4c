import gzip
import json
import random
import re
import subprocess
import sys
import textwrap
import unicodedata

import pyarrow as pa
import pyarrow.parquet
import pytest

from tests.support import ROOT


def dedup(*args, cwd=None):
    command = [sys.executable, ROOT / "docs/examples/dedup.py", *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, timeout=200)
    assert "Traceback" not in done.stderr, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()], done


def prose(seed, length=1500):
    return "".join(random.Random(seed).choices("abcdefghé字.", k=length))


def jaccard(one, other):
    first, second = ({text[at : at + 24] for at in range(len(text) - 23)} for text in (one, other))
    return len(first & second) / len(first | second)


@pytest.mark.slow
def test_groups_are_the_same_on_1_2_and_4_processes_and_recall_follows_exact_jaccard(tmp_path):
    chance, pairs = random.Random(0), []
    for seed in range(600):
        edited = list(text := prose(seed))
        for at in chance.sample(range(len(text)), seed % 40):
            edited[at] = "#"
        pairs.append((text, "".join(edited)))
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": a}) + "\n" for a, _ in pairs))
    pyarrow.parquet.write_table(
        pa.table({"text": [b for _, b in pairs]}), tmp_path / "b.parquet", 64
    )

    groups, *others = (dedup(".", "--procs", procs, cwd=tmp_path)[0] for procs in (1, 2, 4))
    assert others == [groups, groups]
    found = [[f"a.jsonl:{at}", f"b.parquet:{at}"] in groups for at in range(1, 601)]
    assert sum(found) == len(groups)  # so no two strangers are together
    similarities = [jaccard(*pair) for pair in pairs]
    for low, high in [(0.9, 1.01), (0.8, 0.9), (0.7, 0.8), (0.5, 0.7), (0, 0.5)]:
        some = [at for at, each in enumerate(similarities) if low <= each < high]
        odds = [1 - (1 - similarities[at] ** 13) ** 20 for at in some]
        spread = sum(each * (1 - each) for each in odds) ** 0.5
        assert len(some) > 40 and abs(sum(found[at] for at in some) - sum(odds)) <= 3 * spread + 1


def test_files_as_people_save_them_are_read_and_problems_are_named(tmp_path):
    text = f"{prose(1)}\n{prose(2)}\n" * 2
    line = json.dumps({"body": text}, ensure_ascii=False)
    lines = [f"\ufeff{line}", "", "{oops", '{"text": "x"}', "[1]", '{"body": null}', '{"body": ""}']
    for name, data in {
        "a.txt": text.encode(),
        "b.txt": f"\ufeff{text}".replace("\n", "\r\n").encode(),
        "c.JSONL": "\r\n".join([*lines, line]).encode() + b"\n\xff\n",
        "d.parquet": b"not really",
        "empty.txt": b"",
        "latin.txt": "été".encode("latin-1"),
        "short": b"ab",
        "short too": b"ab",
        "wide.txt": "wide".encode("utf-16-le"),
    }.items():
        (tmp_path / name).write_bytes(data)
    pyarrow.parquet.write_table(pa.table({"body": [None, text]}), tmp_path / "e.parquet")
    pyarrow.parquet.write_table(pa.table({"other": [text] * 9}), tmp_path / "f.parquet")

    groups, done = dedup(".", "a.txt", "absent", "--field", "body", cwd=tmp_path)
    assert groups == [
        ["a.txt", "b.txt", "c.JSONL:1", "c.JSONL:8", "e.parquet:2"],
        ["short", "short too"],
    ]
    assert re.findall(r"skipped '(.*?)'", done.stderr) == [
        *(f"c.JSONL:{line}" for line in (3, 4, 5, 6, 9)),
        *("d.parquet", "e.parquet:1", "f.parquet", "latin.txt", "wide.txt", "absent"),
    ]
    assert done.returncode == 1 and "100% of 12 files" in done.stderr


def test_the_same_text_is_found_in_any_form_and_any_kind_of_file(tmp_path):
    text = prose(3).replace(".", " ")
    record, other = ({"text": each} for each in (text, prose(4)))
    lines = [json.dumps(each) for each in (other, record)]
    forms = {
        "a.txt": text,
        "b nfd.txt": unicodedata.normalize("NFD", text),
        "c no-break.txt": text.replace(" ", "\u00a0"),
        "d wrapped.txt": "\r\n".join(textwrap.wrap(text.upper(), 9)),
        "e lines.json": "\n".join(lines),
        "f mac.jsonl": "\r".join([*lines, "[1]"][::-1]),
        "g array.json": f"\ufeff\n{json.dumps([other, record], indent=2)}",
        "h strings.json": json.dumps([other["text"], text]),
        "i object.json": f'{{"meta": {{}}\n, "text": {json.dumps(text)}}}',
        "j.jsonl.GZ": "\n".join(lines),
        "k.txt.gz": text,
        "l broken.json": '\n[\n{"text": "a"}\n{"text": "b"}]',
        "m empty.json": "\n",
    }
    for name, content in forms.items():
        pack = gzip.compress if name.lower().endswith(".gz") else bytes
        (tmp_path / name).write_bytes(pack(content.encode()))
    (tmp_path / "n cut.jsonl.gz").write_bytes(gzip.compress(prose(5).encode())[:-40])

    (same, others), done = dedup(".", "--procs", 3, cwd=tmp_path)
    assert " ".join(name[0] + name.partition(":")[2] for name in same) == (
        "a b c d e2 f2 g2 h2 i j2 k"
    )
    assert [name[0] for name in others] == [*"efghj"]
    bad_line, broken, cut = (
        line for line in done.stderr.splitlines() if line.startswith("skipped")
    )
    assert "f mac.jsonl:1" in bad_line
    assert "not valid JSON" in broken and "line 4" in broken and "n cut" in cut


@pytest.mark.slow
@pytest.mark.timeout(240)
def test_pythons_encodings_are_near_duplicates():
    groups, _ = dedup()
    (group,) = [each for each in groups if any(name.endswith("/cp037.py") for name in each)]
    assert any(name.endswith("/cp1140.py") for name in group)
    assert all("/encodings/" in name for name in group)
