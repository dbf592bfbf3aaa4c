"""The arguments that `open_procs`, `open_pool` and `open_hosts` have in common, checked."""

import os
from abc import abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeAlias

import msgspec

from meshcore._actors.node import Node, check_node
from meshcore._actors.policies import Policy, check_callback, check_policy
from meshcore._actors.supervision.spawning import check_name
from meshcore._base.blocking import aio_form
from meshcore._base.config import Config, check_number, config_or
from meshcore._base.errors import InvalidType, InvalidValue, Undeliverable
from meshcore._base.paths import absolute
from meshcore._base.shape import in_block
from meshcore._procs.launcher import Local
from meshcore._procs.placement import Env, Notice, encode_variables
from meshcore.abc import Launcher

OnNotice: TypeAlias = Callable[[Notice], object] | None
Folder: TypeAlias = str | os.PathLike[str] | None
Modules: TypeAlias = str | Iterable[str]

_MOST_GPUS = 1024


class Shared(Launcher):
    """Hosts that are up already."""

    @abstractmethod
    def _defaults(self) -> tuple[Config, Node | None]:
        """For a block on them."""


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    launcher: Launcher
    env: Env
    gpus: float | None
    preload: tuple[str, ...]
    setup: Callable[[], object] | None
    name: str  # or "" if it has none
    log_dir: Path | None
    on_failure: Policy
    on_notice: OnNotice
    on_undeliverable: Callable[[Undeliverable], object] | None
    config: Config | None
    node: Node | None

    @classmethod
    def check(
        cls,
        launcher: object,
        *,
        env: Env = None,
        gpus: float | None = None,
        preload: Modules = (),
        setup: Callable[[], object] | None = None,
        name: str | None = None,
        log_dir: Folder = None,
        on_failure: Policy = None,
        on_notice: OnNotice = None,
        on_undeliverable: Callable[[Undeliverable], object] | None = None,
        config: Config | None = None,
        node: object = None,
    ) -> "Plan":
        launcher = Local() if launcher is None else aio_form(launcher)
        if not isinstance(launcher, Launcher):
            raise InvalidType(
                f"launcher must be one such as meshcore.launch.Local(), not {launcher!r}"
            )
        if env is not None and not callable(env):
            encode_variables(env)
        if name is not None:
            check_name(name)
        check_policy(on_failure)
        check_callback("setup", setup)
        check_callback("on_notice", on_notice)
        check_callback("on_undeliverable", on_undeliverable)
        config_or(config, Config())
        node = check_node(node)
        if isinstance(launcher, Shared):
            defaults = launcher._defaults()
            config, node = config or defaults[0], node or defaults[1]
        return cls(
            launcher=launcher,
            env=env,
            gpus=_check_gpus(gpus),
            preload=_check_modules(preload),
            setup=setup,
            name=name or "",
            log_dir=_check_folder(log_dir),
            on_failure=on_failure,
            on_notice=on_notice,
            on_undeliverable=on_undeliverable,
            config=config,
            node=node,
        )

    def worker(self, label: str) -> str:
        """As errors name it."""
        return in_block(self.name, f"worker{label}")


def _check_gpus(gpus: float | None) -> float | None:
    if gpus is not None:
        check_number("gpus", gpus, 0, _MOST_GPUS)
        if gpus > 1 and gpus % 1:
            raise InvalidValue(f"gpus is a whole number, or a fraction of one GPU, not {gpus!r}")
    return gpus


def _check_modules(preload: object) -> tuple[str, ...]:
    names = preload.replace(",", " ").split() if isinstance(preload, str) else preload or ()
    if not isinstance(names, Iterable):
        raise InvalidType(f'preload is a list of names such as ["torch"], not {preload!r:.80}')
    for name in (names := list(names)):
        if not isinstance(name, str):
            raise InvalidType(f'preload takes names such as "torch", not {name!r:.80}')
        if not all(map(str.isidentifier, name.split("."))) or name == "__main__":
            raise InvalidValue(f"{name!r:.80} is not the name of a module that can be preloaded")
    return tuple(dict.fromkeys(names))


def _check_folder(folder: object) -> Path | None:
    if folder is None:
        return None
    if not isinstance(folder, str | os.PathLike):
        raise InvalidType(f"log_dir must be the path of a folder, not {folder!r:.80}")
    if not (text := os.fsdecode(folder)).strip() or "\0" in text:
        raise InvalidValue(f"log_dir must be the path of a folder, not {text!r:.80}")
    return Path(absolute(text))
