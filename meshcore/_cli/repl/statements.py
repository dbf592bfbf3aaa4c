"""Telling where a statement ends."""

import ast
import codeop
import re
import warnings

from meshcore._procs.console import Terminal

_ERRORS = SyntaxError, ValueError, OverflowError, RecursionError, MemoryError
_CONTINUES = re.compile(r"\s|#|(else|elif|except|finally)\b")


def is_finished(text: str, ahead: str) -> bool:
    """Whether Enter runs `text`. `ahead` is what has been typed or pasted since.

    A block ends at a blank line, unless more of it is already there to be seen.
    """
    if not _is_whole([text, ""], "exec"):
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            body = ast.parse(text).body
    except _ERRORS:
        return True
    if not (body and (hasattr(body[-1], "body") or isinstance(body[-1], ast.Match))):
        return True
    following = (line for line in ahead.splitlines() if line.strip() and line[0] != "#")
    return not (text.rpartition("\n")[2].strip() or _CONTINUES.match(next(following, "")))


async def read_piped(terminal: Terminal) -> str | None:
    """`None` at the end of the input. A block ends at a blank line, or at the next statement."""
    lines: list[str] = []
    while (line := await terminal.read("")) is not None:
        if lines and line.strip() and not _CONTINUES.match(line) and _is_whole([*lines, ""]):
            terminal.unread.appendleft(line)
            return "\n".join(lines)
        lines.append(line if line.strip() or not _is_whole([*lines, ""]) else "")
        if _is_whole(lines) and (lines[-1] or not await _block_goes_on(terminal)):
            return "\n".join(lines)
    return "\n".join(lines) or None


async def _block_goes_on(terminal: Terminal) -> bool:
    """A script has blank lines inside its classes, and what follows them is there to be seen."""
    while terminal.has_input and (line := await terminal.read("")) is not None:
        if line.strip() and not line.startswith("#"):
            terminal.unread.appendleft(line)
            return bool(_CONTINUES.match(line))
    return False


def _is_whole(lines: list[str], mode: str = "single") -> bool:
    """One with an error is as whole as it will ever be."""
    compiler = codeop.CommandCompiler()
    compiler.compiler.flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with warnings.catch_warnings(action="ignore"):
        try:
            return compiler("\n".join(lines), "<stdin>", mode) is not None
        except _ERRORS:
            return True
