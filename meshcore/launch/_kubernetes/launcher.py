"""`Kubernetes`, and its arguments."""

import functools
import importlib.util
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

from meshcore import Config, Node, UsageError
from meshcore._base.errors import InvalidValue
from meshcore.launch._kubernetes.manifests import Json, check_resources, check_template, make_pod
from meshcore.launch._remote import PathLike, Remote, Shells, word

_NAMESPACE = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")
_LONGEST_WAIT = 3600  # of a pod for an owner that is silent, and of the kubelet for a pod
_ENDING = 5  # seconds, from an agent's last worker to its pod's end


class Kubernetes(Remote):
    """Starts each agent in a pod of one indexed Job. Pods must be able to connect to this machine.

    It uses the kubeconfig's current context, or else this pod's service account. It needs the extra
    `meshcore-actors[kubernetes]`.

    Args:
        pods: How many.
        image: It has Python and meshcore.
        namespace: The default is that of the context, or of this pod.
        gpus: For each pod, as `nvidia.com/gpu`. This and the next two are both request and limit.
        cpus: For each pod.
        memory: For each pod, such as "64Gi", or in bytes.
        template: Merged into the pod's spec. Its container with no image, or this one, is ours.
        python: The interpreter in the image. The default is `python3`.
        code: Folders to copy to the pods, and put on their `sys.path`.
        timeout: For the pods to be scheduled and running, and then again for the agents (G5).
    """

    _has_a_queue = _passes_shared_key = True

    def __init__(
        self,
        pods: int,
        *,
        image: str,
        namespace: str | None = None,
        gpus: int | None = None,
        cpus: float | str | None = None,
        memory: int | str | None = None,
        template: Mapping[str, Any] | None = None,
        python: PathLike | None = None,
        code: Iterable[PathLike] = (),
        timeout: float | None = 600,
    ) -> None:
        super().__init__(pods, python or "python3", code, timeout)
        self._image = word("image", image).strip()
        if len(self._image.split()) != 1:
            raise InvalidValue(f"image must be the name of one, not {image!r:.80}")
        self._namespace = (
            None if namespace is None else word("namespace", namespace).strip().lower()
        )
        if self._namespace is not None and not _NAMESPACE.fullmatch(self._namespace):
            raise InvalidValue(f"{namespace!r:.80} cannot be the name of a namespace")
        self._resources = check_resources(gpus, cpus, memory)
        self._template = check_template(template, self._image)

    def _start(self, node: Node, config: Config) -> AbstractAsyncContextManager[Shells]:
        if missing := missing_client():
            raise UsageError(missing)
        from meshcore.launch._kubernetes.job import open_job

        pod = functools.partial(self._make_pod, config)
        return open_job(self.hosts, self._namespace, pod, self._timeout, config)

    def _make_pod(self, config: Config, job: str, addresses: Sequence[str]) -> Json:
        patience = _LONGEST_WAIT if self._timeout is None else min(self._timeout, _LONGEST_WAIT)
        command = [*self._agent, *(f"--owner={it}" for it in addresses), f"--patience={patience}"]
        grace = math.ceil(min(config.notice + config.grace, _LONGEST_WAIT)) + _ENDING
        return make_pod(job, self._image, command, self._resources, grace, self._template)


def missing_client() -> str:
    """What to do about that, if it is."""
    if all(map(importlib.util.find_spec, ("kubernetes", "httpx"))):
        return ""
    return 'the Kubernetes launcher needs `pip install "meshcore-actors[kubernetes]"`'
