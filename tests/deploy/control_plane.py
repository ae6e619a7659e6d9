"""A real Kubernetes control plane on loopback, with no nodes, and Docker in a kubelet's place."""

import base64
import contextlib
import json
import re
import secrets
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path

from containers import CACHE, LONG, docker, output_of, poll, unique_name
from support import attempt, run

TOOLS = CACHE / "kubernetes" / "bin"
PACKAGES = ["etcd", "kubernetes-client", "kubernetes-helm", "kubernetes-server"]
CONTROLLERS = "statefulset,disruption,job,serviceaccount,garbagecollector"


def install_tools() -> None:
    if all((TOOLS / tool).exists() for tool in ("etcd", "helm", "kube-apiserver", "kubectl")):
        return
    channel = ["--override-channels", "--channel=conda-forge"]
    run(
        "micromamba", "create", "--yes", "--prefix", TOOLS.parent, *channel, *PACKAGES, timeout=LONG
    )


def free_urls(*schemes: str) -> list[str]:
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in schemes]
        ports = [listener.getsockname()[1] for listener in held]
    return [f"{scheme}://127.0.0.1:{port}" for scheme, port in zip(schemes, ports, strict=True)]


@contextlib.contextmanager
def running(folder: Path, tool: str, flags: dict[str, object]) -> Iterator[None]:
    command = [TOOLS / tool, *(f"--{name}={value}" for name, value in flags.items())]
    with (
        (folder / f"{tool}.log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def control_plane(folder: Path) -> Iterator[Path]:
    """Gives the path of a kubeconfig."""
    install_tools()
    etcd, peers, api = free_urls("http", "http", "https")
    token = secrets.token_hex()
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    run("openssl", "genrsa", "-out", folder / "accounts.key", "2048")
    config = folder / "kubeconfig"
    for words in (
        ["set-cluster", "test", f"--server={api}", "--insecure-skip-tls-verify"],
        ["set-credentials", "test", f"--token={token}"],
        ["set-context", "test", "--cluster=test", "--user=test"],
        ["use-context", "test"],
    ):
        run(TOOLS / "kubectl", "--kubeconfig", config, "config", *words)
    store = {
        "data-dir": folder / "etcd",
        "listen-client-urls": etcd,
        "advertise-client-urls": etcd,
        "listen-peer-urls": peers,
    }
    server = {
        "etcd-servers": etcd,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": api.rpartition(":")[2],
        "endpoint-reconciler-type": "none",
        "cert-dir": folder / "certificates",
        "token-auth-file": folder / "tokens",
        "authorization-mode": "RBAC",
        "service-account-issuer": api,
        "service-account-key-file": folder / "accounts.key",
        "service-account-signing-key-file": folder / "accounts.key",
    }
    manager = {
        "kubeconfig": config,
        "controllers": CONTROLLERS,
        "leader-elect": "false",
        "secure-port": 0,
    }
    ready = [TOOLS / "kubectl", "--kubeconfig", config, "get", "--raw=/readyz"]
    with running(folder, "etcd", store), running(folder, "kube-apiserver", server):
        poll(lambda: attempt(*ready).returncode == 0, f"the API server is ready; see {folder}")
        with running(folder, "kube-controller-manager", manager):
            yield config


class Namespace:
    """A new one, which admits only pods that meet the standard "restricted"."""

    def __init__(self, config: Path) -> None:
        self.name = unique_name()
        self._scope = ["--kubeconfig", config, "--namespace", self.name]
        self._cache = f"--cache-dir={config.parent / 'cache'}"
        self.kubectl("create", "namespace", self.name)
        self.kubectl("label", "ns", self.name, "pod-security.kubernetes.io/enforce=restricted")

    def kubectl(self, *arguments: object) -> str:
        return run(TOOLS / "kubectl", *self._scope, self._cache, *arguments)

    def helm(self, *arguments: object) -> subprocess.CompletedProcess:
        return attempt(TOOLS / "helm", *self._scope, *arguments)

    def get(self, *what: str) -> dict:
        return json.loads(self.kubectl("get", *what, "--output=json"))

    def wait_for(self, count: int, kind: str, component: str) -> list[dict]:
        def exactly() -> list[list[dict]]:
            items = self.get(kind, f"--selector=app.kubernetes.io/component={component}")["items"]
            return [items] if len(items) == count else []

        return poll(exactly, f"there are {count} {kind} of {component}")[0]


class Node:
    """Runs pods as containers: their command, variables, volumes, user and name in DNS."""

    def __init__(self, namespace: Namespace, folder: Path, cleanup: contextlib.ExitStack) -> None:
        self._namespace = namespace
        self._folder = folder
        self._cleanup = cleanup
        self._network = docker("network", "create", "--internal", namespace.name)
        cleanup.callback(docker, "network", "rm", self._network)

    def start(self, pod: dict) -> str:
        spec = pod["spec"]
        [container] = spec["containers"]
        variables = {each["name"]: _value_of(each, pod) for each in container["env"]}
        options = [f"--env={name}={value}" for name, value in variables.items()]
        options.append("--cap-drop=ALL")
        if user := spec["securityContext"].get("runAsUser"):
            options.append(f"--user={user}:{spec['securityContext']['runAsGroup']}")
        if container["securityContext"].get("readOnlyRootFilesystem"):
            options.append("--read-only")
        if service := spec.get("subdomain"):
            assert self._namespace.get("service", service)["spec"]["clusterIP"] == "None"
            name = f"{spec['hostname']}.{service}.{self._namespace.name}.svc.cluster.local"
            options.append(f"--network-alias={name}")
        volumes = {volume["name"]: volume for volume in spec.get("volumes", [])}
        for mount in container.get("volumeMounts", []):
            source = self._source_of(volumes[mount["name"]])
            mode = "ro" if mount.get("readOnly") else "rw"
            options.append(f"--volume={source}:{mount['mountPath']}:{mode}")
        words = container.get("args", [])
        if command := container.get("command"):
            options.append(f"--entrypoint={command[0]}")
            words = command[1:] + words
        words = [re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], word) for word in words]
        return self.run(*options, container["image"], *words)

    def run(self, *arguments: object) -> str:
        """Starts a container on the pods' network."""
        created = docker("create", "--no-healthcheck", f"--network={self._network}", *arguments)
        self._cleanup.callback(docker, "rm", "--force", "--volumes", created)
        self._cleanup.callback(lambda: print(output_of(created)[-2000:]))  # Shown on a failure.
        docker("start", created)
        return created

    def _source_of(self, volume: dict) -> object:
        if claim := volume.get("persistentVolumeClaim"):
            name = docker("volume", "create", f"{self._namespace.name}-{claim['claimName']}")
            # This fails, and does no harm, until the last container that uses it has gone.
            self._cleanup.callback(attempt, "docker", "volume", "rm", name)
            return name
        folder = self._folder / unique_name()
        folder.mkdir()
        folder.chmod(0o755)
        for source in volume["projected"]["sources"]:
            data = self._namespace.get("secret", source["secret"]["name"])["data"]
            for item in source["secret"]["items"]:
                (folder / item["path"]).write_bytes(base64.b64decode(data[item["key"]]))
                (folder / item["path"]).chmod(volume["projected"]["defaultMode"])
        return folder


def _value_of(variable: dict, pod: dict) -> str:
    if "value" in variable:
        return variable["value"]
    path = variable["valueFrom"]["fieldRef"]["fieldPath"]
    return pod["metadata"]["labels"][re.fullmatch(r"metadata\.labels\['(.*)'\]", path)[1]]
