"""Count the words in some files, on several processes, and print the commonest.

With no PATH, this reads the running Python's own standard library.
"""

import argparse
import os
import re
import sys
import sysconfig
import time
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import trio

import meshcore

MARKS = "".join(c for c in map(chr, range(0x3100)) if unicodedata.category(c).startswith("M"))
WORD = re.compile(rf"[^\W\d_]+(?:[{MARKS}]+[^\W\d_]*|'[^\W\d_]+)*")
# A terminal's colours, titles and links, as in a saved log; and a soft hyphen.
UNSEEN = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\a\x1b\n]*\a?|[ -/]*[0-~])|\u00ad")
BATCH = 16  # files


class WordCounter(meshcore.Actor):
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    @meshcore.endpoint
    def count(self, paths: list[Path]) -> list[str]:
        """Add these files' words to the counts, and say why any file is skipped."""
        problems = []
        for path in paths:
            try:
                self.counts.update(count_words(path))
            except OSError as error:
                problems.append(f"{str(path)!r}: {error.strerror}")
            except UnicodeError:
                problems.append(f"{str(path)!r}: it is not UTF-8 text")
        return problems

    @meshcore.endpoint
    def totals(self) -> Counter[str]:
        return self.counts


def count_words(path: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    with path.open(encoding="utf-8") as file:
        while text := "".join(file.readlines(1 << 20)):
            if "\0" in text:
                raise UnicodeError  # as UTF-16 has, which may well decode
            text = UNSEEN.sub("", text).replace("\u2019", "'")
            text = unicodedata.normalize("NFC", text.casefold())
            counts.update(WORD.findall(text))
    return counts


async def count_all(files: list[Path], processes: int) -> tuple[Counter[str], list[str]]:
    batches = (files[at : at + BATCH] for at in range(0, len(files), BATCH))
    done, problems = 0, []

    async def feed(counter: meshcore.ActorMesh[WordCounter]) -> None:
        nonlocal done
        for batch in batches:  # shared, so each process takes another as it finishes one
            problems.extend(await counter.call_one(WordCounter.count, batch))
            show_progress(done, done := done + len(batch), len(files))

    async with meshcore.open_procs(processes) as procs:
        counters = await procs.spawn(WordCounter)
        async with trio.open_nursery() as nursery:
            for counter in counters:
                nursery.start_soon(feed, counter)
        return sum(await counters.call(WordCounter.totals), Counter[str]()), problems


def show_progress(before: int, done: int, total: int) -> None:
    if sys.stderr.isatty() or before * 10 // total < done * 10 // total:
        end = "\r" if sys.stderr.isatty() and done < total else "\n"
        print(f"[{'#' * (done * 30 // total):30}] {done}/{total} files", end=end, file=sys.stderr)


def files_in(folder: Path, skip: frozenset[str] = frozenset()) -> Iterator[Path]:
    def give_up(error: OSError) -> None:
        sys.exit(f"cannot list {error.filename!r}: {error.strerror}")

    for parent, folders, names in os.walk(folder, onerror=give_up):
        folders[:] = sorted(set(folders) - skip)
        yield from filter(Path.is_file, (Path(parent, name) for name in sorted(names)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "paths", metavar="PATH", nargs="*", type=Path, help="UTF-8 files, or folders"
    )
    parser.add_argument("--procs", type=int, default=4, help="how many processes (default 4)")
    parser.add_argument("--top", type=int, default=10, help="how many words to show (default 10)")
    options = parser.parse_args()
    if options.top < 1:
        parser.error("--top must be at least 1")

    files: list[Path] = []
    for path in options.paths:
        if not (path.is_dir() or path.is_file()):
            parser.error(f"{str(path)!r} is not a file or a folder")
        # Resolved here, since a name such as /dev/stdin means something else in a worker.
        files += files_in(path) if path.is_dir() else [path.resolve()]
    if not options.paths:
        library = files_in(Path(sysconfig.get_path("stdlib")), frozenset({"site-packages", "test"}))
        files = [path for path in library if path.suffix == ".py"]

    sys.stdout.reconfigure(errors="backslashreplace")
    start = time.perf_counter()
    try:
        counts, problems = trio.run(count_all, files, options.procs)
    except meshcore.UsageError as error:
        parser.error(str(error))
    for word, count in sorted(counts.items(), key=lambda item: (-item[1], item[0]))[: options.top]:
        print(f"{count:10,}  {word}")
    for problem in problems:
        print(f"skipped {problem}", file=sys.stderr)
    print(
        f"{counts.total():,} words in {len(files) - len(problems):,} files, "
        f"on {options.procs} processes, in {time.perf_counter() - start:.1f} s",
        file=sys.stderr,
    )
    sys.exit(1 if problems else 0)


if __name__ == "__main__":
    main()
