"""Find near-duplicate documents, and write each group of them as a line of JSON.

A text file is one document. So is each row of a .parquet file, and each line or array item of a
.json, .jsonl or .ndjson file. Text and JSON may be compressed, as .gz, .bz2 or .zst. Spacing, line
breaks, letter case and Unicode's equivalent forms make no difference. With no PATH, this reads the
running Python's own standard library.
"""

import argparse
import contextlib
import io
import itertools
import json
import os
import re
import signal
import sys
import sysconfig
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import trio

import meshcore
from meshcore.shuffle import open_shuffle

SHINGLE, BANDS, ROWS = 24, 20, 13  # two documents that are 80% alike share a band 68% of the time
ODD = np.random.default_rng(0).integers(2**64, size=BANDS * ROWS, dtype="u8") | 1
SCALES, SHIFTS = ODD.astype("u4")[:, None], (ODD >> 32).astype("u4")[:, None]
UNSEEN = re.compile(r"[\s\u00ad\u200b\u2060\ufeff]+")  # Chinese is wrapped where it has no space
CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}


def normalize(text: str) -> str:
    return UNSEEN.sub("", unicodedata.normalize("NFKC", text).casefold())


def band_keys(text: str) -> np.ndarray:
    """A hash of each band of the MinHashes of the text's shingles."""
    letters = np.frombuffer(text.ljust(SHINGLE).encode("utf-32-le", "surrogatepass"), "u4")
    least = np.full(BANDS * ROWS, 2**32 - 1, "u4")
    for at in range(0, len(letters) - SHINGLE + 1, 2048):
        shingles = np.correlate(letters[at : at + 2048 + SHINGLE - 1], ODD[:SHINGLE])
        shingles = ((shingles ^ shingles >> 32) * ODD[-1] >> 32).astype("u4")
        hashes = SCALES * shingles
        hashes += SHIFTS
        least = np.minimum(least, hashes.min(axis=1))
    return (least * ODD).reshape(BANDS, ROWS).sum(axis=1)


def read(path: Path, field: str, share: int, shares: int) -> Iterator[tuple[int, str | Exception]]:
    """One share of a file's documents, or what is wrong with them, by line, item or row."""
    codec = CODECS.get(path.suffix.lower())
    kind = (path.with_suffix("") if codec else path).suffix.lower()
    try:
        with path.open("rb") as raw:
            file = pa.CompressedInputStream(raw, codec) if codec else raw
            if kind in (".parquet", ".json", ".jsonl", ".ndjson"):
                records = rows_in(file, field) if kind == ".parquet" else json_in(file, kind)
                for number, record in records:
                    if number % shares == share:
                        yield number, text_in(record, field)
            elif share == 0:
                text = file.read().decode()
                yield 0, ValueError("it has NUL bytes, so it is not text") if "\0" in text else text
    except (OSError, ValueError, RecursionError, pa.ArrowException) as error:
        yield 0, error


def rows_in(file: BinaryIO, field: str) -> Iterator[tuple[int, object]]:
    if field not in (table := pyarrow.parquet.ParquetFile(file)).schema_arrow.names:
        raise ValueError(f"it has no column {field!r}; see --field")
    batches = table.iter_batches(1024, columns=[field])
    return enumerate((row for batch in batches for row in batch.to_pylist()), 1)


def json_in(file: BinaryIO, kind: str) -> Iterator[tuple[int, object]]:
    """Lines are left as bytes, for the process whose share they are to parse."""
    text = io.TextIOWrapper(file, "latin-1")  # only to split lines, whatever ends them
    lines = enumerate((line.encode("latin-1").removeprefix(b"\xef\xbb\xbf") for line in text), 1)
    number, first = next((each for each in lines if each[1].strip()), (1, b""))
    if first.strip() == b"[" or (kind == ".json" and first and not is_an_object(first)):
        whole = b"".join([b"\n" * (number - 1), first, *(line for _, line in lines)])
        value = json.loads(whole.decode())
        return enumerate(value, 1) if isinstance(value, list) else iter([(0, value)])
    return (each for each in itertools.chain([(number, first)], lines) if each[1].strip())


def is_an_object(line: bytes) -> bool:
    """If the first line of a .json file is a whole one, the file has one on each line."""
    with contextlib.suppress(ValueError):
        return isinstance(json.loads(line), dict)
    return False


def text_in(record: object, field: str) -> str | Exception:
    try:
        record = json.loads(record.decode()) if isinstance(record, bytes) else record
    except (ValueError, RecursionError) as error:
        return error
    text = record.get(field) if isinstance(record, dict) else record
    return text if isinstance(text, str) else ValueError(f"it has no string {field!r}; see --field")


def explain(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return "it is not UTF-8 text"
    if isinstance(error, json.JSONDecodeError):
        return f"it is not valid JSON: {error}"
    return getattr(error, "strerror", None) or str(error)


class Finder(meshcore.Actor):
    @meshcore.endpoint
    async def find(self, files: list[Path], field: str, progress: meshcore.SendPort) -> tuple:
        """Links between documents that share a bucket, and problems. Each has a file and a line."""
        me, links, problems, keys, documents = meshcore.current_actor(), set(), {}, [], []

        async def insert() -> None:
            files, lines = np.repeat(np.array(documents, "i8").reshape(-1, 2), BANDS, axis=0).T
            table = pa.table({"key": np.array(keys, "u8").ravel(), "file": files, "line": lines})
            await shuffle.insert_table(table, key="key")
            del keys[:], documents[:]

        async with progress, open_shuffle("bands", 16 * len(me.mesh)) as shuffle:
            for file, path in enumerate(files):
                for line, text in read(path, field, (me.rank - file) % len(me.mesh), len(me.mesh)):
                    if isinstance(text, Exception):
                        problems[file, line] = explain(text)
                    elif text := normalize(text):
                        keys.append(band_keys(text))
                        documents.append((file, line))
                        await (insert() if len(keys) == 4096 else trio.lowlevel.checkpoint())
                await progress.send(None)
            await insert()
            await shuffle.finish()
            async for _, chunks in shuffle.extract():
                firsts = {}  # of each bucket
                async for table in chunks:
                    for key, file, line in zip(*table.to_pydict().values(), strict=True):
                        if (first := firsts.setdefault(key, (file, line))) != (file, line):
                            links.add((first, (file, line)))
        return links, problems


def components(links: set) -> list[list]:
    groups: dict = {}
    for link in links:
        small, large = sorted((groups.setdefault(end, [end]) for end in link), key=len)
        if small is not large:
            large += small
            groups.update(dict.fromkeys(small, large))
    return sorted(sorted(group) for document, group in groups.items() if document == group[0])


async def find_groups(files: list[Path], field: str, processes: int) -> tuple[list[list], dict]:
    async def show_progress() -> None:
        done, total, is_terminal = 0, len(files) * processes, sys.stderr.isatty()
        async for _ in receive:
            done += 1
            if (done - 1) * (ticks := 100 if is_terminal else 10) // total < done * ticks // total:
                end = "\r" if is_terminal and done < total else "\n"
                print(f"{done * 100 // total}% of {len(files)} files", end=end, file=sys.stderr)

    async with meshcore.open_procs(processes) as procs, trio.open_nursery() as nursery:
        finders, (send, receive) = await procs.spawn(Finder), meshcore.open_port(1024)
        nursery.start_soon(show_progress)
        async with send:
            links, problems = zip(*await finders.call(Finder.find, files, field, send), strict=True)
    return components(set().union(*links)), {
        at: why for some in problems for at, why in some.items()
    }


def files_in(path: Path, skip: tuple[str, ...] = ()) -> Iterator[Path]:
    """A folder that cannot be listed is given like a file, and so is reported when it is read."""
    if not (path.is_dir() and os.access(path, os.R_OK | os.X_OK)):
        yield path
        return
    for each in sorted(path.iterdir()):
        is_folder = each.is_dir() and not each.is_symlink() and each.name not in skip
        if is_folder or each.is_file() or not each.exists():
            yield from files_in(each, skip)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", metavar="PATH", nargs="*", type=Path, help="files, or folders")
    parser.add_argument("--field", default="text", help="the key or column (default: text)")
    parser.add_argument("--procs", type=int, default=4, help="how many processes (default: 4)")
    options = parser.parse_args()
    if options.procs < 1:
        parser.error("--procs must be at least 1")
    for path in options.paths:
        if os.path.exists(path) and not (path.is_file() or path.is_dir()):
            parser.error(f"{str(path)!r} is not a file or a folder")

    found = [file for path in options.paths for file in files_in(path)]
    if not options.paths:
        library = files_in(Path(sysconfig.get_path("stdlib")), ("site-packages", "test"))
        found = [path for path in library if path.suffix == ".py"]
    files = list({os.path.realpath(path): path for path in found}.values())  # each one once
    try:
        groups, problems = trio.run(find_groups, files, options.field, options.procs)
    except* KeyboardInterrupt:
        os._exit(130)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # as for `| head`

    def name(file: int, line: int) -> str:
        return f"{files[file]}:{line}" if line else str(files[file])

    for group in groups:
        print(json.dumps([name(*document) for document in group]))
    for document, why in sorted(problems.items()):
        print(f"skipped {name(*document)!r}: {why}", file=sys.stderr)
    print(f"{len(groups)} groups hold {sum(map(len, groups))} documents", file=sys.stderr)
    sys.exit(1 if problems else 0)


if __name__ == "__main__":
    main()
