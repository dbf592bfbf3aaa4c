"""Saying once what many ranks have in common."""

import re
from collections.abc import Callable, Collection, Mapping

from meshcore._base.errors import SupervisionError
from meshcore._base.waits import name_ranks

_MOST_KINDS = 3


def kind_of(text: str) -> str:
    """Failures are alike if they differ only in numbers, such as those of ranks and processes."""
    return re.sub(r"\d+", "0", text)


def say_alike(ranks: Collection[int]) -> str:
    """To follow what is said of the first."""
    return f" ({name_ranks(ranks)} failed alike)" if len(ranks) > 1 else ""


def describe_failures(texts: Mapping[int, str], name: Callable[[int], str]) -> str:
    """`texts` are by rank, with the first cause first."""
    kinds: dict[str, list[int]] = {}
    for rank, text in texts.items():
        kinds.setdefault(kind_of(text), []).append(rank)
    shown, rest = list(kinds.values())[:_MOST_KINDS], list(kinds.values())[_MOST_KINDS:]
    phrases = [f"{name(ranks[0])}: {texts[ranks[0]]}{say_alike(ranks)}" for ranks in shown]
    if rest:
        phrases.append(f"and in other ways on {name_ranks(it for ranks in rest for it in ranks)}")
    return "; ".join(phrases)


class FailedAlike:
    """The ranks whose failures have only repeated the one that is ending their block."""

    def __init__(self) -> None:
        self._ranks: set[int] = set()

    def adds_to(self, first: BaseException | None, error: BaseException) -> bool:
        if not (isinstance(first, SupervisionError) and isinstance(error, SupervisionError)):
            return False
        ours, theirs = first.failure, error.failure
        is_same_mesh = (ours.actor, ours.replica) == (theirs.actor, theirs.replica)
        if is_alike := is_same_mesh and kind_of(ours.reason) == kind_of(theirs.reason):
            self._ranks |= {ours.rank, theirs.rank}
        return is_alike

    def reword(self, first: BaseException | None) -> None:
        if isinstance(first, SupervisionError) and self._ranks:
            first.args = (first.failure.reason + say_alike(self._ranks),)
