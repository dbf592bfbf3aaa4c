import attrs

from meshcore._base.config import check_number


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
