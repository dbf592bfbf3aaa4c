import os
import signal
import subprocess
import sys
import threading
import time
import types

import pytest

import meshcore
from meshcore._procs.printing import Printer
from meshcore.launch import Local
from tests.ordinary.support import run_script, script
from tests.support import Worker, program, until

pytestmark = pytest.mark.anyio


class Plain(meshcore.Actor):
    @meshcore.endpoint
    def run(self, fn):
        return fn()


@pytest.mark.one_case
@pytest.mark.parametrize(
    "launcher", ["Local()", "Command('env', ['here'])"], ids=["local", "remote"]
)
def test_workers_have_the_owners_flags_arguments_path_and_recursion_limit(tmp_path, launcher):
    body = f"""
        import pathlib, sys
        from meshcore.launch import Command, Local

        def look():
            import late
            flags = sys.flags.optimize, sys.warnoptions, sys._xoptions, sys.stdout.write_through
            return flags, sys.argv, sys.getrecursionlimit(), late.NAME

        procs = open_procs(launcher={launcher})
        spawn(procs)
        (folder := pathlib.Path("made later").absolute()).mkdir()
        (folder / "late.py").write_text("NAME = 'late'")
        sys.path.insert(0, str(folder))
        sys.setrecursionlimit(4321)
        print(call(spawn(procs), Runner.run, look) == [look()], look()[1:])
        """
    (tmp_path / "job.py").write_text(script(body))
    flags = ["-OO", "-W", "error::UserWarning", "-X", "utf8", "-X", "mine=a b", "-u"]
    command = [sys.executable, *flags, "job.py", "--lr", "a b"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "True (['job.py', '--lr', 'a b'], 4321, 'late')\n", done.stderr


def test_the_scripts_logging_holds_for_what_actors_log(tmp_path):
    (tmp_path / "chatty.py").write_text(
        "import logging\nlog = logging.getLogger('chatty')\nlog.propagate = False\n"
        "log.addHandler(logging.StreamHandler())\n"
    )
    _, err = run_script(
        tmp_path,
        """
        import chatty, logging, sys
        logging.basicConfig(level=logging.INFO, format="<{levelname}|{name}> {message}", style="{")
        logging.getLogger("quiet").setLevel(logging.ERROR)
        file = logging.FileHandler(sys.argv[1])
        file.setFormatter(logging.Formatter("%(funcName)s: %(message)s, step %(step)d"))
        (log := logging.getLogger("job")).addHandler(file)

        def work():
            log.debug("hidden")
            log.info("loss %.1f", 0.25, extra={"step": 3}, exc_info=KeyError("k"))
            logging.getLogger("quiet").warning("hidden")
            chatty.log.warning("once")

        there(work)
        """,
        tmp_path / "job.log",
    )
    assert err == "[0] <INFO|job> loss 0.2\n[0] KeyError: 'k'\n[0] once\n"
    assert (tmp_path / "job.log").read_text() == "work: loss 0.2, step 3\nKeyError: 'k'\n"


def test_a_progress_bar_shows_while_it_runs(tmp_path):
    body = """
        import os, sys, time, tqdm
        def work(signal):
            with tqdm.tqdm(total=2, desc="training", mininterval=0) as bar:
                bar.update()
                while not os.path.exists(signal):
                    time.sleep(0.01)
                bar.update()
        there(work, sys.argv[1])
        """
    with program(tmp_path, script(body), tmp_path / "seen") as process:
        shown = b""
        while b"1/2" not in shown:
            shown += (data := process.stderr.buffer.read1())
            assert data, shown
        (tmp_path / "seen").touch()
        shown += process.stderr.buffer.read()
    assert shown.count(b"\n") == 1 and b"2/2" in shown
    assert shown.count(b"\r") == shown.count(b"\r[0] training") >= 3


@pytest.mark.parametrize(
    ("pieces", "shown"),
    [
        (["a:1\r", "a:2\r", "a:done\n"], "a 1\ra 2\ra done\n"),
        (["a:x,y\r", "a:\nz\r\n"], "a x,y\r\na z\r\n"),
        (["a:\r1", "a:0", "b:line\n", "a:\r2", "a:\n"], "\ra 10\nb line\n\ra 2\n"),
        (["a:\r1", "b:\r1", "a:\r2\n", "b:\n"], "\ra 1\rb 1\ra 2\nb \n"),
        (["a:\n\nx\n"], "a \na \na x\n"),
    ],
)
def test_a_redrawn_line_keeps_its_prefix_and_runs_into_no_other(capsys, pieces, shown):
    printer = Printer("stdout")
    for piece in pieces:
        printer.render(piece[0], piece[2:].encode()).write_all()
    assert capsys.readouterr().out == shown


async def test_plain_code_installs_signal_handlers_and_gets_what_they_raise():
    def listen():
        seen = []
        before = signal.signal(signal.SIGURG, handler := lambda number, _: seen.append(number))
        os.kill(os.getpid(), signal.SIGURG)
        while not seen:
            time.sleep(0.001)
        kept = signal.getsignal(signal.SIGURG), signal.signal(signal.SIGURG, before)
        return seen, before, kept == (handler, handler)

    def time_out():
        def ring(*_):
            raise TimeoutError("too slow")

        signal.signal(signal.SIGALRM, ring)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            while True:
                pass
        except TimeoutError as error:
            return str(error)

    async with meshcore.open_procs(1) as procs:
        for plain in [await procs.spawn(Plain), await procs.spawn(Plain)]:
            assert await plain.call_one("run", listen) == ([signal.SIGURG], signal.SIG_DFL, True)
            assert await plain.call_one("run", time_out) == "too slow"
        with pytest.raises(OSError, match="Invalid argument"):
            await plain.call_one("run", lambda: signal.signal(signal.SIGKILL, print))


async def test_a_thread_that_plain_code_starts_is_waited_for_but_hides_no_death(tmp_path):  # G6
    def start(then):
        def run():
            threading.main_thread().join()
            then()

        threading.Thread(target=run).start()

    async with meshcore.open_procs(1, config=meshcore.Config(grace=30)) as procs:
        await (await procs.spawn(Plain)).call("run", lambda: start((tmp_path / "saved").touch))
    assert (tmp_path / "saved").exists()

    with pytest.raises(meshcore.SupervisionError, match="exited with code 3"):
        async with meshcore.open_procs(1, config=meshcore.Config(grace=0.2)) as procs:
            plain = await procs.spawn(Plain)
            await plain.call("run", lambda: start(signal.pause))
            await plain.call("run", lambda: sys.exit(3))


@pytest.mark.slow
async def test_workers_share_their_machines_cores_unless_the_user_has_set_a_count(monkeypatch):
    async def counts(_=None, count=2, **options):
        async with meshcore.open_procs(count, **options) as procs:
            workers = await procs.spawn(Worker)
            return list(await workers.call("run", lambda _: os.environ.get("OMP_NUM_THREADS")))

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    half = str(max(1, len(os.sched_getaffinity(0)) // 2))
    assert await counts() == await counts(launcher=Local(2)) == [half] * 2
    assert await counts(count=1) == [None]
    assert await counts(env={"OMP_NUM_THREADS": 7}) == ["7"] * 2
    share = {"OMP_NUM_THREADS": 12, "MESHCORE_CORES": 12}  # as a worker of a larger machine has
    async with meshcore.open_procs(1, env=share) as procs:
        assert await (await procs.spawn(Worker)).call_one("run", counts) == ["6"] * 2


@pytest.mark.heavy
async def test_torch_and_blas_start_their_share_of_threads(monkeypatch):
    def threads():
        import numpy

        numpy.ones((200, 200)) @ numpy.ones((200, 200))
        return len(os.listdir("/proc/self/task")) - threading.active_count()

    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    half = max(1, len(os.sched_getaffinity(0)) // 2)
    async with meshcore.open_procs(2) as procs:
        plain = await procs.spawn(Plain)
        assert max(await plain.call("run", threads)) < half
        assert max(await plain.call("run", lambda: __import__("torch").get_num_threads())) <= half


@pytest.mark.slow
def test_fields_that_the_script_adds_to_records_reach_its_format(tmp_path):
    _, err = run_script(
        tmp_path,
        """
        import logging, numpy

        def make_record(*args, **kwargs):
            (record := logging.LogRecord(*args, **kwargs)).run = "r1"
            return record

        logging.setLogRecordFactory(make_record)
        logging.basicConfig(format="%(run)s %(message)s %(loss).2f")
        (log := logging.getLogger("job")).addFilter(lambda record: record.msg != "hidden")
        there(lambda: [log.warning(it, extra={"loss": numpy.float32(1)}) for it in ("hidden", "a")])
        """,
    )
    assert err == "r1 a 1.00\n"


async def test_installing_a_handler_does_not_wait_for_a_loop_that_waits_for_the_thread():  # G6
    def block_the_loop(_):
        (thread := sys.modules["__main__"].thread).go.set()
        thread.installed.wait()

    def install():
        thread = sys.modules["__main__"].thread
        thread.go.wait()
        signal.signal(signal.SIGURG, print)
        thread.installed.set()

    def prepare(_):
        events = types.SimpleNamespace(go=threading.Event(), installed=threading.Event())
        sys.modules["__main__"].thread = events

    async with meshcore.open_procs(1) as procs:
        plain, worker = await procs.spawn(Plain), await procs.spawn(Worker)
        await worker.call("run", prepare)
        await plain.cast("run", install)
        await until(lambda: worker.call_one("run", lambda _: is_waiting()))
        await worker.call("run", block_the_loop)
        assert await plain.call_one("run", lambda: signal.getsignal(signal.SIGURG) is print)


def is_waiting():
    return any(frame.f_code.co_name == "wait" for frame in sys._current_frames().values())
