"""The variables that tell a process which rank it is, of whatever started the owner or the agent.

Libraries go by them, so in a worker they would make every process the same rank of another job.
"""

import os
import re
from collections.abc import Mapping

TORCH_GROUP = ("MASTER_ADDR", "WORLD_SIZE")  # a process that is given these is one of its ranks
_OF_A_TASK = re.compile(
    r"SLURM_(PROCID|LOCALID|NODEID|GTIDS|NTASKS.*|NPROCS.*|STEP_NUM_TASKS|(STEP_)?TASKS_PER_NODE)"
    r"|OMPI_COMM_WORLD_.*|PMIX_RANK|PMI_(RANK|SIZE|FD)|MPI_LOCAL(NRANKS|RANKID)"
)
_OF_TORCHRUN = re.compile(
    r"TORCHELASTIC_.*|(LOCAL_|GROUP_|ROLE_)(RANK|WORLD_SIZE)|ROLE_NAME|RANK|MASTER_PORT"
)


def take_environment(given: Mapping[str, str]) -> None:
    """torchrun's stay unless `given` has a group of its own: the worker may act for its owner."""
    has_own_group = all(name in given for name in TORCH_GROUP)
    leaves_torchrun = has_own_group and any(it.startswith("TORCHELASTIC_") for it in os.environ)
    for name in list(os.environ):
        if _OF_A_TASK.fullmatch(name) or (leaves_torchrun and _OF_TORCHRUN.fullmatch(name)):
            del os.environ[name]
    os.environ.update(given)
