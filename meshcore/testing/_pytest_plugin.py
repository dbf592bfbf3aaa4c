"""`@pytest.mark.simulate`: run an async test in the simulator."""

import functools
import inspect
from typing import Any

import pytest

from meshcore.testing._faults import Faults
from meshcore.testing._runs import seed_from_environment, simulate

_SEED = "meshcore_seed"


def _options(
    seeds: int | list[int] = 20, faults: Faults | None = None, shrink: bool = True
) -> tuple[Any, dict[str, Any]]:
    return range(seeds) if isinstance(seeds, int) else seeds, {"faults": faults, "shrink": shrink}


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "simulate(seeds=20, faults=None, shrink=True): run in meshcore's simulator, for each seed",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if marker := metafunc.definition.get_closest_marker("simulate"):
        seeds, _ = _options(*marker.args, **marker.kwargs)
        chosen = seed_from_environment()
        if _SEED not in metafunc.fixturenames:
            metafunc.fixturenames.append(_SEED)
        metafunc.parametrize(_SEED, seeds if chosen is None else [chosen], ids="seed{}".format)


@pytest.hookimpl(tryfirst=True)  # before another plugin takes the test for one of its own
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        marker = item.get_closest_marker("simulate")
        if marker and isinstance(item, pytest.Function):
            _, options = _options(*marker.args, **marker.kwargs)
            item.obj = functools.partial(_run, item.obj, item.callspec.params[_SEED], options)


def _run(test: Any, seed: Any, options: dict[str, Any], /, **fixtures: object) -> None:
    if not inspect.iscoroutinefunction(test):
        pytest.fail("a test that is marked simulate must be async def")
    simulate(functools.partial(test, **fixtures), seed=seed, **options)
