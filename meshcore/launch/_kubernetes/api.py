"""The requests that the launcher makes of the API server.

The official client reads the credentials. Its own requests block, so these go by httpx, on the
loop, where they can be cancelled.
"""

import contextlib
import json
import random
import ssl
from collections.abc import AsyncIterator, Callable
from typing import Any, NoReturn

import anyio
import httpx

from meshcore import MeshError
from meshcore._base.errors import summarize
from meshcore._base.loop import logger
from meshcore.launch._kubernetes.credentials import Credentials, load_credentials
from meshcore.launch._kubernetes.manifests import Json

# The Role in docs/kubernetes.md.
RIGHTS = {
    "jobs": ["create", "list", "watch", "patch", "delete"],
    "pods": ["list", "watch", "delete"],
    "secrets": ["create"],
    "events": ["list", "watch"],
}
_GROUPS = {"jobs": "batch"}
_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
_OUTAGE = 20.0  # how long a request is tried for, if the server fails or cannot be reached
_WATCH_SECONDS = 240  # after which the server ends one, so that a dead connection is found out
_LONGEST_PAUSE = 5.0
_BAD_CERTIFICATE = 495  # as nginx has it


class ApiError(MeshError):
    def __init__(self, message: str, code: int = 0, retry_after: float = 0) -> None:
        """`code` is HTTP's, or 0 if there was no answer."""
        super().__init__(message)
        self.code = code
        self.retry_after = retry_after


class Api:
    _credentials: Credentials
    _client: httpx.AsyncClient

    def __init__(self, stack: contextlib.AsyncExitStack, namespace: str | None) -> None:
        self.namespace = namespace or ""
        self.trouble = ""  # with the last request, if that is being tried again
        self._stack = stack

    @property
    def server(self) -> str:
        return self._credentials.server

    async def log_in(self) -> None:
        """Again after a 401, since tokens expire."""
        found = await anyio.to_thread.run_sync(load_credentials, abandon_on_cancel=True)
        self._credentials, self.namespace = found, self.namespace or found.namespace
        try:
            self._client = httpx.AsyncClient(
                base_url=found.server,
                headers=found.headers,
                verify=found.context,
                proxy=found.proxy,
            )
        except (httpx.InvalidURL, ValueError, ImportError) as error:
            raise MeshError(f"cannot use the API server {found.server!r}: {error}") from error
        self._stack.push_async_callback(self._client.aclose)

    async def check_rights(self) -> None:
        """All now, since the right to clean up would be missed too late."""
        missing = []
        for resource, verbs in RIGHTS.items():
            for verb in verbs:
                wish = {"namespace": self.namespace, "verb": verb, "resource": resource}
                spec = {"resourceAttributes": wish | {"group": _GROUPS.get(resource, "")}}
                review = await self._ask("POST", _REVIEWS, json={"spec": spec})
                if not review["status"]["allowed"]:
                    missing.append(f"{verb} {resource}")
        if missing:
            raise MeshError(
                f"Forbidden: in the namespace {self.namespace!r}, this Kubernetes user cannot "
                f"{', '.join(missing)}. Is that the right one? docs/kubernetes.md has the Role"
            )

    async def create(self, resource: str, manifest: Json) -> None:
        """Names are random, so one that is taken is of an attempt whose answer was lost."""
        strictly = {"fieldValidation": "Strict"}  # or a misspelt field would be dropped
        await self._ask("POST", self._path(resource), 409, json=manifest, params=strictly)

    async def patch(self, resource: str, name: str, changes: Json) -> None:
        headers = {"Content-Type": "application/merge-patch+json"}
        await self._ask("PATCH", f"{self._path(resource)}/{name}", json=changes, headers=headers)

    async def delete(self, resource: str, name: str, **options: object) -> None:
        await self._ask("DELETE", f"{self._path(resource)}/{name}", 404, json=options)

    async def list(self, resource: str, selector: Json) -> Json:
        return await self._ask("GET", self._path(resource), params=selector)

    async def watch(
        self, resource: str, selector: Json, on_change: Callable[[str, Json | None], object]
    ) -> NoReturn:
        """`on_change` gets each object by its name, and `None` for one that has gone.

        Nothing ends this, since a job that is running has no need of the API server.
        """

        def take(name: str, item: Json | None) -> None:
            (known.discard if item is None else known.add)(name)
            on_change(name, item)

        known, version, failures = set[str](), None, 0
        while True:
            try:
                if version is None:
                    listing = await self.list(resource, selector)
                    items = {item["metadata"]["name"]: item for item in listing["items"]}
                    for name in [*known - items.keys(), *items]:
                        take(name, items.get(name))
                    version = listing["metadata"]["resourceVersion"]
                version, failures = await self._follow(resource, selector, version, take), 0
                await _pause(0)
            except MeshError as error:
                version, failures = None, failures + 1  # 410 says that it is too old
                if failures == 3:
                    logger.warning("cannot watch %s, and trying again: %s", resource, error)
                await _pause(failures, getattr(error, "retry_after", 0))

    async def _follow(
        self, resource: str, selector: Json, version: str, take: Callable[[str, Json | None], None]
    ) -> str:
        """Until the server ends the watch. It gives the version to go on from."""
        params = {"watch": "true", "allowWatchBookmarks": "true", "resourceVersion": version}
        params |= selector | {"timeoutSeconds": str(_WATCH_SECONDS)}
        options = {"params": params, "timeout": httpx.Timeout(_OUTAGE, read=_WATCH_SECONDS + 10)}
        failure = None
        async with self._send("GET", self._path(resource), options) as response:
            async for line in response.aiter_lines():
                kind, item = map(json.loads(line).get, ("type", "object"))
                if kind == "ERROR":  # which is its last
                    failure = _refusal(item.get("code", 0), item)
                    continue
                version = item["metadata"]["resourceVersion"]
                if kind != "BOOKMARK":
                    take(item["metadata"]["name"], item)
                if kind == "DELETED":
                    take(item["metadata"]["name"], None)
        if failure:
            raise failure
        return version

    async def _ask(self, method: str, path: str, harmless: int = -1, **options: Any) -> Json:
        """One that is throttled is tried for as long as the caller lets it."""
        give_up, failures, has_logged_in = anyio.current_time() + _OUTAGE, 0, False
        while True:
            try:
                async with self._send(method, path, {"timeout": _OUTAGE} | options) as response:
                    answer: Json = json.loads(await response.aread())
                self.trouble = ""
                return answer
            except ApiError as error:
                is_outage = not 0 < error.code < 500 and anyio.current_time() < give_up
                if error.code == harmless:
                    return {}
                if error.code == 401 and not has_logged_in:
                    has_logged_in = True
                    await self.log_in()
                elif is_outage or error.code == 429:
                    self.trouble = str(error)
                    await _pause(failures := failures + 1, error.retry_after)
                else:
                    raise

    @contextlib.asynccontextmanager
    async def _send(self, method: str, path: str, options: Json) -> AsyncIterator[httpx.Response]:
        name = self._credentials.server_name
        extensions = {"sni_hostname": name} if name else {}
        try:
            async with self._client.stream(method, path, extensions=extensions, **options) as reply:
                if not reply.is_success:
                    status = {"reason": reply.reason_phrase, "message": path}
                    with contextlib.suppress(ValueError, TypeError):  # a proxy's is not JSON
                        status |= json.loads(await reply.aread())
                    raise _refusal(reply.status_code, status, reply.headers.get("Retry-After", ""))
                yield reply
        except (httpx.HTTPError, OSError, json.JSONDecodeError) as error:
            cause = _first_cause(error)  # under trio, httpx's own has no text
            code = _BAD_CERTIFICATE if isinstance(cause, ssl.SSLCertVerificationError) else 0
            words = f"cannot talk to the API server {self.server}: {summarize(cause)}"
            raise ApiError(words, code) from error

    def _path(self, resource: str) -> str:
        root = f"/apis/{_GROUPS[resource]}" if resource in _GROUPS else "/api"
        return f"{root}/v1/namespaces/{self.namespace}/{resource}"


@contextlib.asynccontextmanager
async def open_api(namespace: str | None) -> AsyncIterator[Api]:
    """Call its `log_in` first."""
    stack = contextlib.AsyncExitStack()
    try:
        yield Api(stack, namespace)
    finally:
        with anyio.CancelScope(shield=True):
            await stack.aclose()


def _first_cause(error: BaseException) -> BaseException:
    """But not the cancellation behind a timeout."""
    while isinstance(cause := error.__cause__ or error.__context__, Exception):
        if isinstance(error, ssl.SSLCertVerificationError | httpx.TimeoutException):
            break
        error = cause
    return error


def _refusal(code: int, status: Json, retry_after: str = "") -> ApiError:
    words = f"the API server says {status.get('reason') or code}: {status.get('message')}"
    words += ". It does not accept the credentials; have they expired?" * (code == 401)
    return ApiError(words, code, float(retry_after) if retry_after.isdecimal() else 0)


async def _pause(failures: int, retry_after: float = 0) -> None:
    backoff = min(0.1 * 2 ** min(failures, 10), _LONGEST_PAUSE)
    await anyio.sleep(max(retry_after, random.uniform(backoff / 2, backoff)))
