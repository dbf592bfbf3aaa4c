"""Stacks that are read from outside."""

import argparse

import pytest

from meshcore._agent.introspection.peeking import line_at, read_stacks
from tests.support import program

PRELUDE = """
import sys, threading, time
from meshcore._agent.introspection.peeking import signposted
"""


def test_every_line_is_the_one_that_python_gives():
    with open(argparse.__file__) as file:
        codes = [compile(file.read(), "argparse", "exec")]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, type(code))]
        for start, end, line in code.co_lines():
            for offset in (start, end - 2) if line and end > start else ():
                assert line_at(code.co_linetable, code.co_firstlineno, offset) == line


@pytest.mark.parametrize("name", ["plain", "café", "步骤", "𠀀"])
def test_each_threads_stack_is_read_through_generators_and_calls_from_c(tmp_path, name):
    source = f"""{PRELUDE}
def items():
    yield ready.set() or time.sleep(60)  # sleeps
class Outer:
    def {name}(self):
        sum(items())
ready = threading.Event()
threading.Thread(target=Outer().{name}).start()
with signposted():
    print(ready.wait()); input()
"""
    with program(tmp_path, source) as process:
        process.stdout.readline()
        stacks = read_stacks(process.pid)
    assert sorted([(it.function, it.line) for it in stack] for stack in stacks) == [
        [("<module>", 13)],
        [(f"Outer.{name}", 9), ("items", 6)],
    ]
    assert any(stack[-1].source.endswith("# sleeps") for stack in stacks)


def test_stacks_that_change_under_the_reader_harm_neither_process(tmp_path):  # G9
    source = f"""{PRELUDE}
def recurse(depth):
    return depth and recurse(depth - 1)
def nest(depth):
    yield from nest(depth - 1) if depth else [1]
def churn():
    recurse(900), list(nest(50)), eval("lambda: recurse(20)")()
with signposted():
    print("ready")
    while True:
        (thread := threading.Thread(target=churn)).start()
        churn(), thread.join()
"""
    with program(tmp_path, source) as process:
        process.stdout.readline()
        seen = {it.function for _ in range(200) for each in read_stacks(process.pid) for it in each}
        assert process.poll() is None
    assert "recurse" in seen
