"""The chart, installed on a real API server whose controllers make its pods."""

import contextlib
import json
import secrets
import shutil

import pytest

from containers import DEPLOY, PROGRAMS, docker, output_of, poll
from control_plane import Namespace, Node, control_plane
from marks import faults, parse_pushes, parse_weights
from support import attempt, run

pytestmark = pytest.mark.full

CHART = DEPLOY / "helm" / "gradpool"
NAME = "ps-gradpool"
INSECURE = {"image": {"repository": "gradpool"}, "security": {"insecure": True}}
SECURE = INSECURE | {"security": {"tlsSecret": "tls", "tokenSecret": "token"}}


@pytest.fixture(scope="module")
def kubeconfig(tmp_path_factory):
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba, to install Kubernetes and Helm")
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as config:
        yield config


@pytest.fixture
def namespace(kubeconfig):
    return Namespace(kubeconfig)


@pytest.fixture
def helm(namespace, tmp_path):
    def apply(values, *command, refusal=None):
        file = tmp_path / "values.json"
        file.write_text(json.dumps(values))
        result = namespace.helm(*command or ("upgrade", "--install", "ps"), CHART, "--values", file)
        assert (result.returncode != 0) == bool(refusal), result.stdout + result.stderr
        assert (refusal or "") in result.stderr

    return apply


def container_of(pod):
    return pod["spec"]["containers"][0]


@pytest.mark.parametrize("values", [INSECURE, SECURE | {"worker": {"image": "train"}}])
def test_it_passes_lint(helm, values):
    helm(values, "lint", "--strict")


@pytest.mark.parametrize(
    ("values", "refusal"),
    [
        ({"image": {"repository": ""}}, "set image.repository"),
        ({"security": {}}, "set security.tlsSecret and security.tokenSecret"),
        ({"security": {"tokenSecret": "token"}}, "set security.tlsSecret"),
        ({"security": {"insecure": "false"}}, "insecure"),
        ({"security": {"insecure": True, "tlsSecret": "tls"}}, "unset either"),
        ({"shards": 0}, "shards"),
        ({"shard": 2}, "shard"),
    ],
)
def test_it_refuses_values_that_are_unsafe_or_wrong(helm, namespace, values, refusal):
    helm(INSECURE | values, refusal=refusal)
    assert namespace.get("statefulsets")["items"] == []


def test_it_installs_upgrades_and_keeps_the_volumes_at_the_end(helm, namespace):
    awkward = ['a: "b"', "{{ c }}\n- d", "1"]
    values = SECURE | {"worker": {"image": "train:1", "command": awkward}}
    values["metrics"] = {"enabled": True}
    helm(values)
    # None becomes ready here, so three pods show that they start in parallel.
    for pod in namespace.wait_for(3, "pods", "shard"):
        shard = container_of(pod)
        assert pod["spec"]["terminationGracePeriodSeconds"] == 1800
        assert "--insecure" not in shard["args"]
        assert "--insecure-metrics" in shard["args"]
        assert shard["image"] == run(PROGRAMS / "gradpool", "--version").strip().replace(" ", ":")
        ports = {port["name"]: port["containerPort"] for port in shard["ports"]}
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert f"--listen=0.0.0.0:{ports[shard[probe]['tcpSocket']['port']]}" in shard["args"]
    service = namespace.get("service", NAME)["spec"]
    assert service["publishNotReadyAddresses"]
    selector = ",".join(f"{name}={value}" for name, value in service["selector"].items())
    worker = namespace.wait_for(4, "pods", "worker")[0]
    assert len(namespace.get("pods", f"--selector={selector}")["items"]) == 3
    assert container_of(worker)["command"] == awkward
    assert "tls.key" not in json.dumps(worker)

    values["worker"]["replicas"] = 6
    helm(values | {"extraArgs": awkward})
    pods = namespace.wait_for(6, "pods", "worker")
    assert worker["metadata"]["uid"] in [pod["metadata"]["uid"] for pod in pods]
    template = namespace.get("statefulset", NAME)["spec"]["template"]
    assert container_of(template)["args"][-3:] == awkward

    values["worker"] = {"image": "train:2", "replicas": 2}
    helm(values)
    pods = namespace.wait_for(2, "pods", "worker")
    assert [container_of(pod)["image"] for pod in pods] == ["train:2"] * 2

    helm(values | {"shards": 4}, refusal="only with persistence.sharedClaim")
    assert namespace.helm("uninstall", "ps").returncode == 0
    namespace.wait_for(0, "pods", "shard")
    namespace.wait_for(3, "persistentvolumeclaims", "shard")


def test_shards_that_share_a_claim_change_in_number_once_they_have_stopped(helm, namespace):
    values = INSECURE | {"persistence": {"sharedClaim": "all"}}
    helm(values)
    namespace.wait_for(3, "pods", "shard")
    helm(values | {"shards": 2}, refusal="only while none runs")
    namespace.kubectl("scale", f"statefulset/{NAME}", "--replicas=0")
    poll(lambda: not namespace.get("statefulset", NAME)["status"]["replicas"], "they have stopped")
    helm(values | {"shards": 2})
    for pod in namespace.wait_for(2, "pods", "shard"):
        assert pod["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"] == "all"


def test_a_worker_is_replaced_after_another_has_ended_well(helm, namespace):
    def end(pod, phase):
        status = json.dumps({"status": {"phase": phase}})
        name = pod["metadata"]["name"]
        namespace.kubectl("patch", "pod", name, "--subresource=status", f"--patch={status}")

    values = INSECURE | {"worker": {"image": "train", "replicas": 3}}
    helm(values)
    done, failing, _ = namespace.wait_for(3, "pods", "worker")
    end(done, "Succeeded")
    poll(lambda: namespace.get("jobs")["items"][0]["status"].get("succeeded"), "one has ended")
    end(failing, "Failed")
    pods = namespace.wait_for(4, "pods", "worker")
    assert [pod["status"]["phase"] for pod in pods].count("Pending") == 2

    values["worker"]["replicas"] = 0
    helm(values)
    poll(lambda: not namespace.get("jobs")["items"][0]["status"].get("active"), "they are paused")


def test_the_longest_name_of_a_release_works(helm, namespace):
    helm(INSECURE | {"worker": {"image": "train"}}, "install", "a" * 53)
    namespace.wait_for(3, "pods", "shard")
    namespace.wait_for(4, "pods", "worker")


def make_secrets(namespace, folder):
    """As docs/deploy.md does."""
    key, certificate = folder / "tls.key", folder / "tls.crt"
    names = f"subjectAltName=DNS:*.{NAME}.{namespace.name}.svc.cluster.local"
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=gradpool"]
    run("openssl", *request, "-addext", names, "-keyout", key, "-out", certificate)
    files = [f"--from-file={file}" for file in (key, certificate, f"ca.crt={certificate}")]
    create = ["create", "secret", "generic"]
    namespace.kubectl(*create, "tls", *files)
    namespace.kubectl(*create, "token", f"--from-literal=token={secrets.token_hex()}")


@pytest.mark.parametrize("values", [INSECURE, SECURE], ids=["insecure", "secure"])
def test_its_pods_train_and_restore(helm, namespace, image, tmp_path, values):
    make_secrets(namespace, tmp_path)
    changes = {
        "image": {"repository": image, "tag": "latest"},
        "metrics": {"enabled": True},
        "worker": {"image": image, "command": ["one_hot", "train"], "replicas": 2},
    }
    helm(values | changes)
    with contextlib.ExitStack() as cleanup:
        node = Node(namespace, tmp_path, cleanup)
        pods = namespace.wait_for(3, "pods", "shard")
        shards = [node.start(pod) for pod in pods]
        for shard in shards:
            poll(lambda shard=shard: "listening on" in output_of(shard), "a shard listens")
        workers = [node.start(pod) for pod in namespace.wait_for(2, "pods", "worker")]
        for worker in workers:
            poll(lambda worker=worker: '"count": 2' in output_of(worker), "both workers train")
        assert "one-hot" in docker("exec", shards[1], "gradpool", "status")
        stranger = ["--env=GRADPOOL_TOKEN_FILE=", shards[1], "gradpool", "status"]
        assert (attempt("docker", "exec", *stranger).returncode == 0) == (values is INSECURE)

        docker("stop", *workers)
        docker("stop", *shards)
        shards = [node.start(pod) for pod in pods]
        weights = parse_weights(docker("exec", shards[0], "one_hot", "read"))
        pushes = parse_pushes("\n".join(docker("logs", worker) for worker in workers))
        assert faults(weights, pushes, undone=set()) == []
