import os

import anyio
import pytest

import meshcore
from meshcore.testing import current_simulation
from tests.hosts.support import variable
from tests.support import Worker


@pytest.mark.anyio
async def test_setup_runs_first_in_each_process_and_a_name_is_on_all_that_it_says(tmp_path, capsys):
    def setup():
        os.environ["SET_UP"] = os.environ.get("SET_UP", "") + "once"
        print("set up")

    folder = tmp_path / "new" / "logs"
    with pytest.raises(meshcore.SupervisionError, match=r"^a/b/Worker\[dp=1\] on .* code 3"):
        async with meshcore.open_procs({"dp": 2}, setup=setup, name="a/b", log_dir=folder) as procs:
            mesh = await procs.spawn(Worker)
            await procs[1].restart()
            assert await variable(mesh, "SET_UP") == ["once"] * 2
            with pytest.raises(meshcore.CallError, match=r"fail failed on a/b/Worker\[dp=0\]"):
                await mesh.call("fail", 0)
            await mesh[1].call_one("run", lambda _: os.write(2, b"\xff last") and os._exit(3))
    assert "a/b[dp=0] set up\n" in capsys.readouterr().out
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == {
        "a_b-0.log": b"set up\n",
        "a_b-1.log": b"set up\nset up\n\xff last\n",
    }


@pytest.mark.anyio
@pytest.mark.slow
async def test_a_pool_and_an_executor_take_them_too(tmp_path):
    options = {"setup": lambda: print("set up"), "log_dir": tmp_path / "logs"}
    async with meshcore.open_pool(2, name="serve", **options):
        pass

    def run():
        with meshcore.Executor(1, preload=["wave"], **options) as executor:
            return executor.submit(lambda: "wave" in os.sys.modules).result()

    assert await anyio.to_thread.run_sync(run)
    names = sorted(path.name for path in (tmp_path / "logs").iterdir())
    assert names == ["serve-replica0-0.log", "serve-replica1-0.log", "worker-replica0-0.log"]


class Setups:
    count = 0
    fail_at = ()


async def flaky_setup():
    Setups.count += 1
    count = Setups.count
    await anyio.sleep(1)
    if count in Setups.fail_at:
        raise OSError("no such mount")


@pytest.mark.simulate(seeds=5)
async def test_a_setup_that_raises_fails_the_start_and_later_counts_as_a_failure():
    Setups.count, Setups.fail_at = 0, [2]
    with pytest.raises(meshcore.SupervisionError, match="in its setup, OSError") as raised:
        async with meshcore.open_procs(2, setup=flaky_setup, on_failure=meshcore.Restart()):
            pytest.fail("it has started")
    assert isinstance(raised.value.__cause__, OSError)

    Setups.count, Setups.fail_at = 0, [2, 3]
    async with meshcore.open_procs(1, setup=flaky_setup, on_failure=meshcore.Restart()) as procs:
        current_simulation().kill(procs)
        await anyio.sleep(0.5)
        await procs.spawn(Worker)
        assert Setups.count == 4


@pytest.mark.anyio
@pytest.mark.slow
async def test_a_log_that_cannot_be_written_is_an_error(tmp_path):  # G9
    (tmp_path / "worker-0.log").symlink_to("/dev/full")
    with pytest.raises(meshcore.UsageError, match="cannot make the folder"):
        async with meshcore.open_procs(1, log_dir=tmp_path / "worker-0.log"):
            pass
    with pytest.raises(meshcore.MeshError, match=r"cannot write the log.*No space left"):
        async with meshcore.open_procs(1, log_dir=tmp_path, setup=lambda: print("x")):
            await anyio.sleep_forever()


@pytest.mark.parametrize(
    "options", [{"name": ""}, {"name": "a\nb"}, {"log_dir": 3}, {"log_dir": " "}, {"setup": "f"}]
)
def test_a_bad_option_is_refused_at_the_call(options):
    with pytest.raises(meshcore.UsageError, match=next(iter(options))):
        meshcore.open_procs(1, **options)


@pytest.mark.simulate(seeds=1)
async def test_meshes_are_flattened_split_and_renamed():
    async with meshcore.open_procs(8) as procs:
        mesh = await procs.split(dp=2, tp=4).spawn(Worker)
        coords = await mesh.call("run", lambda _: meshcore.current_actor().coords)
        assert coords[5] == {"dp": 1, "tp": 1}
        cube = mesh.split("tp", a=2, b=2).rename(dp="a", a="dp")
        assert list(cube.shape.items()) == [("a", 2), ("dp", 2), ("b", 2)]
        part = cube.slice(dp=1).flatten("gpu")
        ranks = await part.call("run", lambda _: meshcore.current_actor().rank)
        assert ranks.shape == {"gpu": 4} and ranks == [2, 3, 6, 7]
        assert ranks.split(dim="gpu", x=2, y=2).slice(y=0).rename(x="z") == [2, 6]
        assert cube.flatten() == mesh[:] and mesh[3].flatten("x").shape == {"x": 1}
        for mistake, text in [
            (lambda: mesh.split(a=2, b=4), "no dimension 'rank'"),
            (lambda: mesh.split("tp", a=3), "cannot split 'tp', of size 4"),
            (lambda: mesh.split("tp"), "size of each new dimension"),
            (lambda: mesh.split("tp", dp=2, b=2), "two dimensions named 'dp'"),
            (lambda: mesh.rename(dp="tp"), "two dimensions named 'tp'"),
            (lambda: mesh.rename(pp="x"), "no dimension 'pp'"),
            (lambda: mesh.flatten("a b"), "named like a variable"),
        ]:
            with pytest.raises(ValueError, match=text):
                mistake()
