"""Reinforcement learning in small: generators, a replay buffer and a learner. It needs NumPy.

The task is a contextual bandit, where the best of four actions depends on a state. The learner
lends its weights to the generators after each round. One generator crashes half way, and is given
the current weights before it takes another message.
"""

import os

import numpy as np
import trio

import meshcore

FEATURES, ACTIONS, GENERATORS = 8, 4, 3
ROUNDS, EPISODES, CRASH_ROUND = 10, 200, 5
PAYOFFS = np.random.default_rng(0).normal(size=(FEATURES, ACTIONS))  # what is to be learnt


class ReplayBuffer(meshcore.Actor):
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.rows = np.empty((0, FEATURES + 2))  # a state, the action and its reward
        self.random = np.random.default_rng(1)

    @meshcore.endpoint
    async def add(self, rows: np.ndarray) -> None:
        self.rows = np.concatenate([self.rows, rows])[-self.capacity :]

    @meshcore.endpoint
    async def sample(self, count: int) -> np.ndarray:
        return self.random.choice(self.rows, count)


class Generator(meshcore.Actor):
    def __init__(self, buffer: meshcore.ActorMesh[ReplayBuffer]) -> None:
        self.buffer = buffer
        self.weights, self.version = np.zeros((FEATURES, ACTIONS)), 0

    @meshcore.endpoint
    async def load(self, weights: meshcore.Loan, version: int) -> None:
        await weights.read_into(self.weights)
        self.version = version

    @meshcore.endpoint
    async def play(self, round: int) -> tuple[int, float]:
        """The version that it played with, and how often that picked the best action."""
        rank = meshcore.current_actor().rank
        if (round, rank) == (CRASH_ROUND, 1):
            os._exit(1)
        random = np.random.default_rng([round, rank])
        states = random.normal(size=(EPISODES, FEATURES))
        greedy, payoffs = (states @ self.weights).argmax(axis=1), states @ PAYOFFS
        explores = random.random(EPISODES) < 0.3
        actions = np.where(explores, random.integers(ACTIONS, size=EPISODES), greedy)
        rewards = payoffs[np.arange(EPISODES), actions] + random.normal(0, 0.1, EPISODES)
        await self.buffer.call_one(ReplayBuffer.add, np.column_stack([states, actions, rewards]))
        return self.version, float(np.mean(greedy == payoffs.argmax(axis=1)))

    @meshcore.endpoint
    async def holds(self) -> tuple[int, np.ndarray]:
        return self.version, self.weights


class Learner(meshcore.Actor):
    def __init__(self, buffer: meshcore.ActorMesh[ReplayBuffer]) -> None:
        self.buffer = buffer
        self.weights, self.version = meshcore.shared_empty((FEATURES, ACTIONS), "f8"), 0
        self.weights[:] = 0

    @meshcore.endpoint
    async def learn(self, steps: int) -> None:
        for _ in range(steps):
            batch = await self.buffer.call_one(ReplayBuffer.sample, 256)
            states, taken = batch[:, :FEATURES], np.eye(ACTIONS)[batch[:, -2].astype(int)]
            errors = (states @ self.weights - batch[:, -1:]) * taken
            self.weights -= 0.3 * states.T @ errors / len(batch)
        self.version += 1

    @meshcore.endpoint
    async def publish(self, generators: meshcore.ActorMesh[Generator]) -> np.ndarray:
        """Handlers take turns, so `learn` cannot change the weights while they are lent."""
        async with meshcore.lend(self.weights) as loan:
            await generators.call(Generator.load, loan, self.version)
        return self.weights


async def main() -> None:
    is_back = trio.Event()

    async def catch_up(failure: meshcore.Failure) -> None:
        generator = generators[failure.rank]
        current = await learner.call_one(Learner.publish, generator)
        version, weights = await generator.call_one(Generator.holds)
        same = "the learner's" if np.array_equal(weights, current) else "stale"
        print(f"generator {failure.rank} is back, with version {version}: {same} weights")
        is_back.set()

    async with (
        meshcore.open_procs(2) as services,
        meshcore.open_procs(GENERATORS, on_failure=meshcore.Restart(on_restart=catch_up)) as pool,
    ):
        buffer = await services[0].spawn(ReplayBuffer, 5000)
        learner = await services[1].spawn(Learner, buffer)
        generators = await pool.spawn(Generator, buffer)
        for round in range(ROUNDS):
            results = await generators.try_call(Generator.play, round)
            played = [each for each in results if not isinstance(each, meshcore.ActorDied)]
            if len(played) < GENERATORS:
                # Or the learner could wait for that generator, and its restart for the learner.
                await is_back.wait()
            versions, scores = zip(*played, strict=True)
            print(f"round {round}: versions {list(versions)}, best action {np.mean(scores):.0%}")
            await learner.call_one(Learner.learn, 10)
            await learner.call_one(Learner.publish, generators)


if __name__ == "__main__":
    trio.run(main)
