"""Train a small network whose four layers are in four processes, with the 1F1B schedule.

Each run of the graph is one step: eight microbatches forward and back, and then an update.
"""

import numpy as np
import trio

import meshcore
from meshcore.graph import Graph

WIDTHS = [3, 16, 16, 16, 1]
STAGES, MICROBATCHES, ROWS = len(WIDTHS) - 1, 8, 16


def first_weights(layer):
    shape = WIDTHS[layer], WIDTHS[layer + 1]
    return np.random.default_rng(layer).normal(size=shape) / np.sqrt(shape[0])


class Layer(meshcore.Actor):
    def __init__(self):
        rank = meshcore.current_actor().rank
        self.weights, self.is_last = first_weights(rank), rank == STAGES - 1

    @meshcore.endpoint
    def begin(self):
        self.gradient, self.saved = np.zeros_like(self.weights), {}

    @meshcore.endpoint
    def forward(self, batch, x):
        y = x @ self.weights if self.is_last else np.tanh(x @ self.weights)
        self.saved[batch] = x, y
        return y

    @meshcore.endpoint
    def backward(self, batch, slope):
        """The last layer is given its targets in place of a slope."""
        x, y = self.saved.pop(batch)
        slope = 2 * (y - slope) / (ROWS * MICROBATCHES) if self.is_last else slope * (1 - y**2)
        self.gradient += x.T @ slope
        return slope @ self.weights.T

    @meshcore.endpoint
    def update(self, rate):
        self.weights -= rate * self.gradient

    @meshcore.endpoint
    def read_gradient(self):
        return self.gradient


def one_f_one_b(layers):
    """The inputs are each microbatch's rows and then each one's targets. It gives the guesses."""
    graph = Graph()
    ahead = [graph.input() for _ in range(MICROBATCHES)]  # each one's latest value, going forward
    back = [graph.input() for _ in range(MICROBATCHES)]
    for layer in layers:
        graph.task(layer, Layer.begin)
    # Once the pipeline is full, each stage goes forward on one tick and back on the next.
    for tick in range(2 * (MICROBATCHES + STAGES - 1)):
        for stage, layer in enumerate(layers):
            batch, is_odd = divmod(tick - stage, 2)
            if not is_odd and 0 <= batch < MICROBATCHES:
                ahead[batch] = graph.task(layer, Layer.forward, batch, ahead[batch])
            batch, is_odd = divmod(tick + stage + 1 - 2 * STAGES, 2)
            if not is_odd and 0 <= batch < MICROBATCHES:
                back[batch] = graph.task(layer, Layer.backward, batch, back[batch])
    for layer in layers:
        graph.task(layer, Layer.update, 0.1)
    return graph.compile(*ahead)


def make_data(step):
    x = np.random.default_rng([1, step]).normal(size=(MICROBATCHES, ROWS, WIDTHS[0]))
    return x, np.sin(x[..., :1]) - x[..., 1:2] / 2


async def main():
    async with meshcore.open_procs(STAGES) as procs:
        plan = one_f_one_b(await procs.spawn(Layer))
        async with plan.open() as run:
            for step in range(301):
                x, targets = make_data(step)
                guesses = await run(*x, *targets)
                if step % 100 == 0:
                    print(f"step {step}: loss {np.mean((guesses - targets) ** 2):.4f}")


if __name__ == "__main__":
    trio.run(main)
