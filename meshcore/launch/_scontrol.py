"""What Slurm's controller says of a job and of a node."""

import re

import attrs

from meshcore import MeshError
from meshcore._agent.output import describe_exit
from meshcore.launch._hostlist import expand_hostlist
from meshcore.launch._shells import Subprocess, ending, follow_lines

_SHARE = re.compile(r"\s+Nodes=(\S+) CPU_IDs=.* GRES=(\S*)")
_GRES = re.compile(r"([^,(]+)(?:\((?:CNT:(\w+))?[^)]*\))?")  # gpu:a100:2(IDX:0,3), or nic(CNT:1)


@attrs.frozen
class AllocatedNode:
    name: str
    gres: str  # what the job has there, as srun's --gres takes it
    het_group: int | None


async def describe_nodes(job: str) -> list[AllocatedNode]:
    return parse_job(job, await _scontrol("--details", "show", "job", job))


def parse_job(job: str, lines: list[str]) -> list[AllocatedNode]:
    """Each node once, in Slurm's order. The first id of an array also shows all of its others."""
    nodes, is_ours, group = dict[str, AllocatedNode](), False, None
    for line in lines:
        if line.startswith("JobId="):
            is_ours = bool(re.match(rf"JobId=({job} |\d+ HetJobId={job} )", line))
            offset = re.match(r"JobId=\d+ HetJobId=\d+ HetJobOffset=(\d+)", line)
            group = int(offset[1]) if offset else None
        elif is_ours and (share := _SHARE.match(line)):
            gres = ",".join(f"{it}:{n}" if n else it for it, n in _GRES.findall(share[2]))
            for name in expand_hostlist(share[1]):
                nodes.setdefault(name, AllocatedNode(name, gres, group))
    return sorted(nodes.values(), key=lambda node: node.het_group or 0)


async def find_node_address(name: str) -> str:
    if not (
        found := re.search(r"\bNodeAddr=(\S+)", " ".join(await _scontrol("show", "node", name)))
    ):
        raise MeshError(f"Slurm has no address for {name}")
    return found[1]


async def _scontrol(*args: str) -> list[str]:
    lines: list[str] = []
    shell = Subprocess(["scontrol", *args])
    async with ending([shell]):
        code, tail = await follow_lines(shell, lines.append, lambda text: None)
    if code:
        raise MeshError(f"scontrol {' '.join(args)} {describe_exit(shell, code, tail)}")
    return lines
