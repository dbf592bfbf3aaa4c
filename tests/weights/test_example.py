"""A few steps of docs/examples/grpo.py, with a real model."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest

from tests.support import ROOT

GRPO = [sys.executable, "-u", ROOT / "docs/examples/grpo.py", "--model", "distilbert/distilgpt2"]


@pytest.mark.heavy
@pytest.mark.timeout(500)
def test_a_generators_death_loses_no_step_and_a_trainers_goes_back_to_the_checkpoint(tmp_path):
    options = ["--folder", tmp_path, "--steps", "5", "--save-every", "2", "--prompts", "2"]
    victims, pids, steps, lines = {1: "generating", 3: "training"}, {}, [], []
    with subprocess.Popen([*GRPO, *options], stdout=subprocess.PIPE, text=True) as job:
        try:
            for line in job.stdout:
                lines.append(line)
                if found := re.search(r"(\w+) in process (\d+)", line):
                    pids[found[1]] = int(found[2])
                elif found := re.match(r"step +(\d+)", line):
                    steps.append(int(found[1]))
                    if victim := victims.pop(steps[-1], None):
                        os.kill(pids[victim], signal.SIGKILL)
        except BaseException:
            job.kill()
            raise
    out = "".join(lines)
    assert job.returncode == 0, out
    before, _, after = out.partition("going back to the checkpoint")
    done = before.count("\nstep ")  # 3, unless this process was slow to kill
    assert done >= 3 and steps[:done] == list(range(1, done + 1)), out
    assert steps[done:] in ([3, 4, 5], [5]) and after.count("training in") == 2, out
    assert out.count("generating in") == 3
    for step in range(1, 6):
        samples = json.loads((tmp_path / f"samples/{step}.json").read_text())
        assert len(samples) == 16 and {it["version"] for it in samples} <= {step - 2, step - 1}
    assert len(re.search('points="(.*?)"', (tmp_path / "reward.svg").read_text())[1].split()) == 5
    assert os.listdir(tmp_path / "checkpoints") == ["5"]
