"""The keys and the completion of the prompt for statements."""

import contextlib
import itertools
import re
import rlcompleter
from collections.abc import Iterator
from textwrap import dedent
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.shortcuts import CompleteStyle
from prompt_toolkit.utils import is_dumb_terminal

from meshcore._cli.repl.history import open_history
from meshcore._cli.repl.statements import is_finished

_CONTINUATION = "... "


def statement_prompt(namespace: dict[str, Any]) -> PromptSession[str]:
    keys = KeyBindings()

    @Condition
    def is_indenting() -> bool:
        return not prompt.default_buffer.document.current_line_before_cursor.strip()

    @keys.add("tab", filter=is_indenting)
    def indent(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("    ")

    @keys.add("enter", filter=~is_searching)
    def run_or_go_on(event: KeyPressEvent) -> None:
        buffer, ahead = event.current_buffer, (key.data for key in event.key_processor.input_queue)
        is_above_the_end = "\n" in buffer.document.text_after_cursor.rstrip()
        if not is_above_the_end and is_finished(dedent(buffer.text), "".join(ahead)):
            return buffer.validate_and_handle()
        buffer.newline(copy_margin=False)
        if is_dumb_terminal():  # where nothing is drawn, and keys are only echoed
            prompt.output.write(_CONTINUATION)
            prompt.output.flush()

    prompt = PromptSession[str](
        multiline=True,
        prompt_continuation=_CONTINUATION,
        history=open_history(),
        completer=_Names(namespace),
        complete_style=CompleteStyle.READLINE_LIKE,
        key_bindings=keys,
        enable_suspend=True,
    )
    return prompt


class _Names(Completer):
    def __init__(self, namespace: dict[str, Any]) -> None:
        self._completer = rlcompleter.Completer(namespace)

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        word = re.split(r"[^\w.]", document.current_line_before_cursor)[-1]
        with contextlib.suppress(Exception):  # it evaluates the user's attributes
            each = (self._completer.complete(word, state) for state in itertools.count())
            for name in itertools.takewhile(bool, each if word else ()):
                yield Completion(str(name), -len(word))
