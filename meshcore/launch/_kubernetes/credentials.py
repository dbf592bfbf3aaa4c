"""Which cluster, and as whom: by the user's kubeconfig, or else the pod's service account."""

import os
import ssl
import tempfile
import threading
from pathlib import Path

import attrs

from meshcore import MeshError, UsageError
from meshcore._base.errors import summarize

_NAMESPACE_FILE = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"
_loading = threading.Lock()


@attrs.frozen(repr=False)
class Credentials:
    server: str
    server_name: str | None
    proxy: str | None
    context: ssl.SSLContext
    headers: dict[str, str]
    namespace: str


def _find_kubeconfig(paths: str) -> str | None:
    files = map(os.path.expanduser, paths.split(os.pathsep))
    return os.pathsep.join(it for it in files if os.path.exists(it) and os.path.getsize(it)) or None


def load_credentials() -> Credentials:
    """It blocks, and may run the kubeconfig's credential plugin."""
    where = os.environ.get("KUBECONFIG") or "~/.kube/config"
    kubeconfig = _find_kubeconfig(where)
    if not kubeconfig and "KUBERNETES_SERVICE_HOST" not in os.environ:
        raise UsageError(f"there is no kubeconfig at {where}, and this is not a pod")
    try:
        # The client puts a private key from the kubeconfig in a file, which threads would share.
        with _loading, tempfile.TemporaryDirectory(prefix="meshcore-") as folder:
            return _load(kubeconfig, folder)
    except ImportError:
        raise
    except Exception as error:  # it is whatever reading a file of the wrong shape led to
        source = f"the kubeconfig {kubeconfig}" if kubeconfig else "this pod's service account"
        raise MeshError(f"cannot use {source}: {summarize(error)}") from error


def _load(kubeconfig: str | None, folder: str) -> Credentials:
    from kubernetes import client, config

    settings = client.Configuration()
    settings.proxy = None  # httpx reads the environment's itself
    if kubeconfig:
        config.load_kube_config(kubeconfig, client_configuration=settings, temp_file_path=folder)
        _, current = config.list_kube_config_contexts(kubeconfig)
        namespace = current["context"].get("namespace") or "default"
    else:
        config.load_incluster_config(settings)
        namespace = Path(_NAMESPACE_FILE).read_text().strip()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not settings.verify_ssl:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif settings.ssl_ca_cert:
        context.load_verify_locations(settings.ssl_ca_cert)
    else:
        context.load_default_certs()
    if settings.cert_file:
        context.load_cert_chain(settings.cert_file, settings.key_file)
    headers = {it["key"]: it["value"].strip() for it in settings.auth_settings().values()}
    if kubeconfig and not (headers or settings.cert_file) and settings.host.startswith("https"):
        raise UsageError(
            "its user has no credentials. If a plugin gives them, try `kubectl get pods`"
        )
    server = settings.host, settings.tls_server_name, settings.proxy
    return Credentials(*server, context, headers, namespace)
