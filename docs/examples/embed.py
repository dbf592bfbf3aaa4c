"""Embed each line of some text files, and write the vectors to a Parquet file.

It needs torch, transformers, PyArrow and tqdm. Blank lines are left out. The columns are file,
line, text and embedding. Each vector has length 1. A killed worker changes nothing in the file.
"""

import argparse
import collections
import contextlib
import itertools
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from tqdm import tqdm

import meshcore

# A vector's last bits depend on the lines that it is padded with, so the batches must not vary.
LINES_AT_ONCE = 32
ROWS_IN_A_GROUP = 8192
LONGEST_TEXT = 100_000  # characters that are tokenized, of which the model reads only the first


class Embedder(meshcore.Actor):
    def __init__(self, name: str) -> None:
        import transformers  # only here, since it takes seconds

        transformers.logging.disable_progress_bar()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModel.from_pretrained(name).eval().requires_grad_(False)

    @meshcore.endpoint
    def embed(self, texts: list[str]) -> np.ndarray:
        """The mean of each text's tokens' vectors."""
        tokens = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        sums = (self.model(**tokens).last_hidden_state * tokens.attention_mask[..., None]).sum(1)
        return (sums / sums.norm(dim=1, keepdim=True)).float().numpy()


def read_lines(files: list[Path]) -> Iterator[tuple[str, int, str]]:
    for path in files:
        name = os.fsencode(path).decode(errors="backslashreplace")
        try:
            with path.open(encoding="utf-8-sig") as file:
                for number, line in enumerate(file, 1):
                    if "\0" in line:
                        sys.exit(f"{name!r} is not UTF-8 text: line {number} has a NUL byte")
                    if text := line.strip():
                        yield name, number, text
        except UnicodeError:
            sys.exit(f"{name!r} is not UTF-8 text")


def embed(files: list[Path], model: str, workers: int, total: int) -> Iterator[pa.Table]:
    sent = collections.deque()  # the rows of each batch whose vectors are yet to come

    def batches() -> Iterator[list[str]]:
        lines = read_lines(files)
        while rows := list(itertools.islice(lines, LINES_AT_ONCE)):
            sent.append(rows)
            yield [text[:LONGEST_TEXT] for _, _, text in rows]

    with meshcore.open_pool(workers) as pool:
        embedders = pool.spawn(Embedder, model).options(retries=2)
        with (
            embedders.map(Embedder.embed, batches()) as results,
            tqdm(total=total, unit="line") as bar,
        ):
            for vectors in results:
                names, numbers, texts = zip(*sent.popleft(), strict=True)
                column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
                yield pa.table({"file": names, "line": numbers, "text": texts, "embedding": column})
                bar.update(len(texts))


def write(tables: Iterator[pa.Table], output: Path) -> None:
    """The file appears only when it is whole."""
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=".embed-") as folder:
        first, partial = next(tables), Path(folder, "partial")
        tables = itertools.chain([first], tables)
        with (
            partial.open("wb") as file,
            pyarrow.parquet.ParquetWriter(file, first.schema) as writer,
        ):
            while group := list(itertools.islice(tables, ROWS_IN_A_GROUP // LINES_AT_ONCE)):
                writer.write_table(pa.concat_tables(group))
        partial.replace(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("-o", "--output", type=Path, default=Path("embeddings.parquet"))
    parser.add_argument(
        "--model",
        default="sentence-transformers/all-MiniLM-L6-v2",
        help="its name on the Hugging Face hub, or a folder (default: %(default)s)",
    )
    parser.add_argument("--workers", type=int, default=min(4, len(os.sched_getaffinity(0))))
    options = parser.parse_args()
    files, output = options.files, options.output
    if options.workers < 1:
        parser.error("--workers must be at least 1")
    for path in files:
        if not path.is_file():  # a pipe would not do, since each is read twice
            parser.error(f"{str(path)!r} is not a file")
        if output.exists() and output.samefile(path):
            parser.error(f"{str(path)!r} is both an input and the output")
    if output.is_dir() or not output.parent.is_dir():
        parser.error(f"{str(output)!r} must be a file in a folder that exists")
    try:
        if not (total := sum(1 for _ in read_lines(files))):
            sys.exit("there is no line to embed")
        with contextlib.closing(embed(files, options.model, options.workers, total)) as tables:
            write(tables, output)
    except (OSError, meshcore.MeshError) as error:
        sys.exit(str(error))
    print(f"{total} lines are in {str(output)!r}")


if __name__ == "__main__":
    main()
