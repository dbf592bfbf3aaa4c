"""The faults that strike a simulation by chance, and the record from which they strike again."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeAlias

import attrs

from meshcore._base.config import check_number

_EFFECTS = {
    "delay": "the bytes take {seconds:.3g} s to arrive",
    "split_read": "it gets only some of the bytes",
    "reset": "the connection breaks",
    "partition": "its host is cut off for {seconds:.3g} s",
    "pause": "it is frozen for {seconds:.3g} s",
    "process_death": "it is killed",
    "host_death": "its host dies",
}


@attrs.frozen(kw_only=True)
class Faults:
    """How often things go wrong in a simulation. Each rate is a probability, from 0 to 1.

    `split_read` is for each read from a link, and the others are for each write to one.

    Attributes:
        delay: The bytes take up to `longest_delay` seconds to arrive.
        split_read: The read gets only some of the bytes that are there.
        reset: The connection breaks, and loses some of what was on its way.
        partition: The writer's host is cut off, for up to `longest_outage` seconds.
        pause: The writer is frozen, for up to `longest_outage` seconds.
        process_death: The writer is killed, if it is a worker.
        host_death: The writer's agent is killed with all its workers, if the writer is a worker.
    """

    delay: float = 0
    split_read: float = 0
    reset: float = 0
    partition: float = 0
    pause: float = 0
    process_death: float = 0
    host_death: float = 0
    longest_delay: float = 0.05
    longest_outage: float = 5

    def __attrs_post_init__(self) -> None:
        for name, value in attrs.asdict(self).items():
            check_number(name, value, 0, 1e6 if name.startswith("longest") else 1)


@attrs.frozen
class Fault:
    """One fault that struck a simulation. Give a list of them to `simulate` to have just those.

    Attributes:
        kind: The name of its rate in `Faults`.
        process: The process that it struck, such as `"worker 2 on simulated/1"`.
        number: Which of that process's writes it struck at, or for `split_read` which of its
            reads. A worker that is restarted goes on counting.
        seconds: How long a delay, a partition or a pause lasted.
        time: When it struck, in virtual seconds. It has no effect on a replay.
    """

    kind: str = attrs.field(validator=attrs.validators.in_(tuple(_EFFECTS)))
    process: str
    number: int
    seconds: float = 0
    time: float = attrs.field(default=0, eq=False)

    def __str__(self) -> str:
        moment = f"{'read' if self.kind == 'split_read' else 'write'} {self.number}"
        effect = _EFFECTS[self.kind].format(seconds=self.seconds)
        return f"at {self.time:.3f} s, in {moment} of {self.process}, {effect}"


FaultPlan: TypeAlias = Faults | Sequence[Fault]


class Injector:
    """It has random numbers of its own, and counts for each process by itself.

    So leaving one fault out moves neither the rest of the run's chances, nor the other faults.
    """

    def __init__(self, plan: FaultPlan, seed: int, now: Callable[[], float]) -> None:
        self.struck: list[Fault] = []
        self._rates = plan if isinstance(plan, Faults) else Faults()
        listed = () if isinstance(plan, Faults) else plan
        self._listed = {(it.kind, it.process, it.number): it.seconds for it in listed}
        self._kinds = {it.kind for it in listed} | {
            kind for kind in _EFFECTS if getattr(self._rates, kind)
        }
        self._random = random.Random(f"faults {seed}")
        self._chances: Counter[tuple[str, str]] = Counter()
        self._now = now

    def strike(self, kind: str, process: str) -> Fault | None:
        """Ask at each of that process's chances to have one."""
        if kind not in self._kinds:
            return None
        self._chances[kind, process] = number = self._chances[kind, process] + 1
        seconds = self._listed.get((kind, process, number)) if self._listed else self._draw(kind)
        if seconds is None:
            return None
        self.struck.append(fault := Fault(kind, process, number, seconds, self._now()))
        return fault

    def _draw(self, kind: str) -> float | None:
        rates = self._rates
        if self._random.random() >= getattr(rates, kind):
            return None
        if kind == "delay":
            return self._random.uniform(0, rates.longest_delay)
        is_an_outage = kind in ("partition", "pause")
        return self._random.uniform(0, rates.longest_outage) if is_an_outage else 0
