"""For seeing what a job is doing, and what this machine can do."""

from contextvars import Context

from meshcore._actors.context import actor_var
from meshcore._actors.node import open_bystander
from meshcore._agent.survey.jobs import Listing, find_jobs
from meshcore._agent.survey.reports import (
    Activity,
    ActorReport,
    HostReport,
    ProcessReport,
    ProcessState,
    Wish,
    processes_in,
)
from meshcore._agent.survey.stacks import is_runtime, thread_frames
from meshcore._base.loop import TASK_PREFIX
from meshcore._base.waits import find_wait
from meshcore._memory.probes import GpuProbe, Missing, describe_gpus, describe_ucx, turn_over_on_gpu
from meshcore._procs.console import Terminal, terminal_var
from meshcore._procs.looking import node_at, survey, survey_own, whereabouts

__all__ = [
    "TASK_PREFIX",
    "Activity",
    "ActorReport",
    "GpuProbe",
    "HostReport",
    "Listing",
    "Missing",
    "ProcessReport",
    "ProcessState",
    "Terminal",
    "Wish",
    "actor_name",
    "describe_gpus",
    "describe_ucx",
    "find_jobs",
    "find_wait",
    "is_runtime",
    "node_at",
    "open_bystander",
    "processes_in",
    "survey",
    "survey_own",
    "terminal_var",
    "thread_frames",
    "turn_over_on_gpu",
    "whereabouts",
]


def actor_name(context: Context) -> str | None:
    """The actor that a task with this context belongs to."""
    actor = context.get(actor_var)
    return actor._runner.sender.name if actor else None
