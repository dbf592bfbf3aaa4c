"""`meshcore repl`."""

import anyio
import click

from meshcore._agent.introspection.jobs import Listing
from meshcore._cli.jobs import NO_JOBS, choose, reporting_errors


def _shape(_: object, __: object, text: str | None) -> int | dict[str, int] | None:
    if text is None:
        return None
    try:
        if "=" not in text:
            return int(text)
        pairs = [
            part.split("=")
            for part in text.replace(",", " ").replace(" =", "=").replace("= ", "=").split()
        ]
        if len(sizes := {name: int(size) for name, size in pairs}) == len(pairs):
            return sizes
    except ValueError:
        pass
    raise click.BadParameter(f"{text!r:.80} is neither a number nor sizes such as dp=2,tp=2")


@click.command()
@click.option("--procs", callback=_shape, metavar="SHAPE", help="4, or dp=2,tp=2.  [default: 2]")
@click.option(
    "--attach",
    is_flag=False,
    flag_value="",
    metavar="[ADDRESS]",
    help="Reach the named meshes of a running job: by its address or its pid, or your only one.",
)
@click.option(
    "--backend",
    type=click.Choice(["trio", "asyncio"], case_sensitive=False),
    default="trio",
    show_default=True,
    help="The event loop of the prompt, and of its workers.",
)
def repl(procs: int | dict[str, int] | None, attach: str | None, backend: str) -> None:
    """A Python prompt with top-level await, and processes to spawn actors in."""
    from meshcore._cli.repl import session

    if procs is not None and attach is not None:
        raise click.UsageError("give --procs or --attach, not both")
    with reporting_errors():
        if attach is None:
            code = anyio.run(session.with_procs, 2 if procs is None else procs, backend=backend)
        else:
            code = anyio.run(session.attached_to, _the_job(attach), backend=backend)
    raise SystemExit(code)


def _the_job(address: str) -> Listing | str:
    jobs = choose(address or None)
    if len(jobs) == 1:
        return jobs[0]
    rows = [f"\n  {job.address}  {job.command}" for job in jobs if isinstance(job, Listing)]
    raise click.ClickException(f"say which job to attach to:{''.join(rows)}" if jobs else NO_JOBS)
