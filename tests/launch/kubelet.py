"""A stand-in for the kubelets of some nodes: it runs each pod's command, and reports its status.

    python -m tests.launch.kubelet SERVER CA_FILE TOKEN NODE...

A node is a network namespace, and a container a process namespace. The only image is `IMAGE`, which
is this machine's files. A node that has the label `down` does nothing at all.
"""

import base64
import contextlib
import os
import pathlib
import re
import signal
import ssl
import subprocess
import sys
import tempfile
import time

import httpx

IMAGE = "meshcore-test"
CAPACITY = {"cpu": "8", "memory": "16Gi", "pods": "20", "nvidia.com/gpu": "2"}
UNITS = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "Ki": 1 << 10, "Mi": 1 << 20, "Gi": 1 << 30}


def descendants(pid):
    with contextlib.suppress(OSError):
        for children in pathlib.Path(f"/proc/{pid}/task").glob("*/children"):
            for child in map(int, children.read_text().split()):
                yield child
                yield from descendants(child)


def memory_of(pid):
    with contextlib.suppress(OSError, TypeError):
        return (
            int(re.search(r"RssAnon:\s*(\d+)", pathlib.Path(f"/proc/{pid}/status").read_text())[1])
            << 10
        )
    return 0


class Container:
    def __init__(self, pod, env):
        spec = pod["spec"]["containers"][0]

        def expand(found):
            return "$" if found[0] == "$$" else env.get(found[1], found[0])

        command = [re.sub(r"\$\$|\$\((\w+)\)", expand, word) for word in spec["command"]]
        self.has_own_pids = not pod["spec"].get("hostPID")
        wrapper = ["unshare", "--pid", "--fork", "--mount-proc"] * self.has_own_pids
        limit = spec.get("resources", {}).get("limits", {}).get("memory")
        number, unit = re.fullmatch(r"(\d+)(\w*)", limit or "1000Gi").groups()
        self.limit = int(number) * UNITS[unit]
        self.reason = self.kill_at = None
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            ["ip", "netns", "exec", pod["spec"]["nodeName"], *wrapper, *command],
            stdin=subprocess.DEVNULL,
            stdout=self.log,
            stderr=self.log,
            env=env,
            cwd="/",
        )

    def signal(self, number):
        if self.process.poll() is None:
            pids = [self.process.pid] * (not self.has_own_pids) + [*descendants(self.process.pid)]
            for pid in pids if number == signal.SIGKILL else pids[:1]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)

    def terminate(self, grace):
        if self.kill_at is None:
            self.kill_at = time.monotonic() + grace
            self.signal(signal.SIGTERM)
        if time.monotonic() > self.kill_at:
            self.reason = "Error"
            self.signal(signal.SIGKILL)

    def state(self):
        if (code := self.process.poll()) is None:
            if sum(map(memory_of, descendants(self.process.pid))) > self.limit:
                self.reason = "OOMKilled"
                self.signal(signal.SIGKILL)
            return "Running", {"running": {}}
        code = 137 if self.reason else code if code >= 0 else 128 - code
        end = {"exitCode": code, "reason": self.reason or ("Error" if code else "Completed")}
        self.log.seek(0)
        end["message"] = self.log.read()[-2048:].decode(errors="replace") if code else ""
        return "Failed" if code else "Succeeded", {"terminated": end}


class Kubelet:
    def __init__(self, api):
        self.api = api
        self.containers = {}
        self.reported = {}

    def patch(self, path, changes):
        kind = {"Content-Type": "application/strategic-merge-patch+json"}
        reply = self.api.patch(path, json=changes, headers=kind)
        assert reply.status_code in (200, 404), reply.text

    def register(self, node):
        self.api.post("/nodes", json={"metadata": {"name": node}}).raise_for_status()
        self.patch(f"/nodes/{node}", {"spec": {"taints": None}})
        ready = [{"type": "Ready", "status": "True"}]
        status = {"capacity": CAPACITY, "allocatable": CAPACITY, "conditions": ready}
        self.patch(f"/nodes/{node}/status", {"status": status})

    def sync(self):
        up = self.api.get("/nodes", params={"labelSelector": "!down"}).json()["items"]
        up = {node["metadata"]["name"] for node in up}
        pods = {pod["metadata"]["uid"]: pod for pod in self.api.get("/pods").json()["items"]}
        for uid, (node, container) in list(self.containers.items()):
            if uid not in pods and node in up:
                container.signal(signal.SIGKILL)
                container.process.wait()
                self.containers.pop(uid)[1].log.close()
        for pod in pods.values():
            if pod["spec"].get("nodeName") in up:
                self.sync_pod(pod)

    def sync_pod(self, pod):
        metadata, spec = pod["metadata"], pod["spec"]["containers"][0]
        path, uid = "/namespaces/{namespace}/pods/{name}".format_map(metadata), metadata["uid"]
        is_deleted = "deletionTimestamp" in metadata
        if uid in self.containers:
            _, container = self.containers[uid]
            if is_deleted:
                container.terminate(metadata["deletionGracePeriodSeconds"])
            phase, state = container.state()
        elif is_deleted:
            phase, state = "Failed", {"terminated": {"exitCode": 137}}
        else:
            phase, state = "Pending", {"waiting": self.start(pod)}
        if self.reported.get(uid) != state:
            self.reported[uid] = state
            status = {"name": spec["name"], "image": spec["image"], "imageID": "", "state": state}
            status |= {"ready": phase == "Running", "restartCount": 0}
            self.patch(
                f"{path}/status", {"status": {"phase": phase, "containerStatuses": [status]}}
            )
        if is_deleted and "terminated" in state:
            self.api.delete(path, params={"gracePeriodSeconds": 0})

    def start(self, pod):
        """It gives what the container is waiting for."""
        metadata, spec = pod["metadata"], pod["spec"]["containers"][0]
        if spec["image"] != spec["image"].lower():
            return {"reason": "InvalidImageName", "message": "repository name must be lowercase"}
        if spec["image"] != IMAGE:
            return {"reason": "ImagePullBackOff", "message": f"Back-off pulling {spec['image']}"}
        env = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
        for variable in spec["env"]:
            name, source = variable["name"], variable.get("valueFrom", {})
            if key := source.get("secretKeyRef"):
                secret = self.api.get(f"/namespaces/{metadata['namespace']}/secrets/{key['name']}")
                if secret.is_error:
                    return {"reason": "CreateContainerConfigError", "message": "secret not found"}
                env[name] = base64.b64decode(secret.json()["data"][key["key"]]).decode()
            elif field := source.get("fieldRef"):
                part, *item = re.findall(r"[^\[\]']+", field["fieldPath"].removeprefix("metadata."))
                env[name] = metadata[part][item[0]] if item else metadata[part]
            else:
                env[name] = variable.get("value", "")
        self.containers[metadata["uid"]] = pod["spec"]["nodeName"], Container(pod, env)
        return {"reason": "ContainerCreating"}


def main(server, ca, token, *nodes):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    options = {"headers": {"Authorization": f"Bearer {token}"}, "trust_env": False, "timeout": 60}
    context = ssl.create_default_context(cafile=ca)
    kubelet = Kubelet(httpx.Client(base_url=f"{server}/api/v1", verify=context, **options))
    for node in nodes:
        kubelet.register(node)
    try:
        while True:
            kubelet.sync()
            time.sleep(0.2)
    finally:
        for _, container in kubelet.containers.values():
            container.signal(signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
