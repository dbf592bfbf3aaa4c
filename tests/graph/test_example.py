import itertools
import runpy
import subprocess
import sys
import types

import numpy as np
import pytest

import meshcore
from meshcore.graph import Compute
from tests.support import ROOT

PATH = ROOT / "docs/examples/pipeline_parallel.py"


@pytest.mark.anyio
async def test_the_pipelines_gradients_are_those_of_one_process():
    example = types.SimpleNamespace(**runpy.run_path(PATH))
    weights = [example.first_weights(layer) for layer in range(example.STAGES)]

    def gradient_here(layer, x, targets):
        """By a complex step, so that it shares no backward pass with the example."""
        gradient = np.zeros_like(weights[layer])
        for index in np.ndindex(gradient.shape):
            nudged, y = [each.astype(complex) for each in weights], x
            nudged[layer][index] += 1e-20j
            for each in nudged[:-1]:
                y = np.tanh(y @ each)
            gradient[index] = np.mean((y @ nudged[-1] - targets) ** 2).imag * 1e20
        return gradient

    async with meshcore.open_procs(example.STAGES) as procs:
        layers = await procs.spawn(example.Layer)
        plan = example.one_f_one_b(layers)
        async with plan.open() as run:
            for step in range(2):
                x, targets = example.make_data(step)
                await run(*x, *targets)
                wanted = [gradient_here(layer, x, targets) for layer in range(example.STAGES)]
                for at, got in enumerate(await layers.call("read_gradient")):
                    np.testing.assert_allclose(got, wanted[at], atol=1e-12)
                    weights[at] -= 0.1 * got

    for stage in range(example.STAGES):  # 1F1B holds no more microbatches than there are stages
        tasks = [op.label for op in plan.schedule[f"Layer[{stage}]"] if isinstance(op, Compute)]
        changes = [label.startswith("forward") - label.startswith("backward") for label in tasks]
        assert max(itertools.accumulate(changes)) == example.STAGES - stage


@pytest.mark.slow
def test_the_pipeline_learns():
    out = subprocess.run([sys.executable, PATH], capture_output=True, text=True, check=True).stdout
    losses = [float(line.split()[-1]) for line in out.splitlines()]
    assert len(losses) == 4 and losses[-1] < losses[0] / 10
