"""The chart, installed on a real API server whose controllers make its pods."""

import contextlib
import copy
import json
import secrets
import shutil

import pytest

from containers import DEPLOY, PROGRAMS, docker, etcd_volumes, output_of, poll
from control_plane import Namespace, Node, control_plane
from marks import faults, parse_pushes, parse_weights, setbacks
from support import attempt, run

pytestmark = pytest.mark.full

CHART = DEPLOY / "helm" / "gradpool"
NAME = "ps-gradpool"
INSECURE = {"image": {"repository": "gradpool"}, "security": {"insecure": True}}
SECURE = INSECURE | {"security": {"tlsSecret": "tls", "tokenSecret": "token"}}
PAIRED = {"shards": 2, "standbys": {"enabled": True}, "etcd": {"endpoints": ["etcd:2379"]}}
ETCD_SECRETS = {"caSecret": "etcd", "certSecret": "etcd", "user": "job", "passwordSecret": "login"}


def with_etcd(**values):
    return PAIRED | {"etcd": PAIRED["etcd"] | values}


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


@pytest.mark.parametrize(
    "values",
    [INSECURE, SECURE | {"worker": {"image": "train"}}, SECURE | with_etcd(**ETCD_SECRETS)],
)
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
        ({"standbys": {"enabled": True}}, "set etcd.endpoints"),
        ({"etcd": PAIRED["etcd"]}, "set standbys.enabled"),
        (PAIRED | {"persistence": {"sharedClaim": "all"}}, "unset persistence.sharedClaim"),
        (with_etcd(user="job"), "set both etcd.user and"),
        (with_etcd(passwordSecret="login"), "set both etcd.user and"),
        (with_etcd(certSecret="etcd"), "needs etcd.caSecret"),
        (with_etcd(endpoints=["https://etcd"]), "needs etcd.caSecret"),
        (SECURE | with_etcd(user="job", passwordSecret="login"), "in plain text"),
        (with_etcd(cluster="a/b"), "cluster"),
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


@pytest.mark.parametrize(("values", "daemons"), [({}, 3), (PAIRED | {"shards": 11}, 22)])
def test_the_longest_name_of_a_release_works(helm, namespace, values, daemons):
    helm(INSECURE | values | {"worker": {"image": "train"}}, "install", "a" * 53)
    namespace.wait_for(daemons, "pods", "shard")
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


def pods_by_name(namespace, *options):
    return {pod["metadata"]["name"]: pod for pod in namespace.get("pods", *options)["items"]}


def set_ready(namespace, name):
    status = {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}
    namespace.kubectl("patch", "pod", name, "--subresource=status", f"--patch={json.dumps(status)}")


def test_a_shards_daemons_are_kept_apart_and_have_a_volume_each(helm, namespace):
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    own = {"labelSelector": {"matchLabels": {"app": "noisy"}}, "topologyKey": "rack"}
    changes = {"affinity": {"podAntiAffinity": {required: [own]}}, "worker": {"image": "train"}}
    helm(INSECURE | PAIRED | changes)
    for pod in namespace.wait_for(4, "pods", "shard"):
        users, apart = pod["spec"]["affinity"]["podAntiAffinity"][required]
        assert users == own and apart["topologyKey"] == "kubernetes.io/hostname"
        labels = ",".join(map("=".join, apart["labelSelector"]["matchLabels"].items()))
        [shard] = [word[8:] for word in container_of(pod)["args"] if word.startswith("--shard=")]
        pair = {f"{NAME}-{shard}-0", f"{NAME}-{shard}-1"}
        assert pod["metadata"]["name"] in pair
        assert pods_by_name(namespace, f"--selector={labels}").keys() == pair
    namespace.wait_for(4, "persistentvolumeclaims", "shard")
    variables = container_of(namespace.wait_for(4, "pods", "worker")[0])["env"]
    [address] = [one for one in variables if one["name"] == "GRADPOOL_ADDRESS"]
    hosts = [one.partition(".")[0] for one in address["value"].split(",")]
    assert hosts == [f"{NAME}-0-0", f"{NAME}-0-1"]


def test_upgrades_that_would_strand_checkpoints_or_split_a_pair_are_refused(helm, namespace):
    helm(INSECURE | PAIRED)
    helm(INSECURE | {"shards": 2}, refusal="standbys.enabled cannot change")
    helm(INSECURE | PAIRED | {"shards": 3}, refusal="number of shards cannot change")
    helm(INSECURE | with_etcd(cluster="other"), refusal="two primaries")
    helm(INSECURE, "install", "lone")
    helm(INSECURE | PAIRED | {"shards": 3}, "upgrade", "lone", refusal="enabled cannot change")


def test_a_drain_takes_one_daemon_of_a_shard_until_that_is_ready_again(helm, namespace, tmp_path):
    def evict(name):
        eviction = tmp_path / "eviction.json"
        kind = {"apiVersion": "policy/v1", "kind": "Eviction"}
        eviction.write_text(json.dumps(kind | {"metadata": {"name": name}}))
        path = f"/api/v1/namespaces/{namespace.name}/pods/{name}/eviction"
        namespace.kubectl("create", f"--raw={path}", f"--filename={eviction}")

    def wait_for_budgets(*allowed):
        def budgets():
            return [one["status"]["disruptionsAllowed"] for one in namespace.get("pdb")["items"]]

        poll(lambda: budgets() == list(allowed), f"the budgets allow {allowed}")

    helm(INSECURE | PAIRED)
    for pod in namespace.wait_for(4, "pods", "shard"):
        set_ready(namespace, pod["metadata"]["name"])
    wait_for_budgets(1, 1)
    evict(f"{NAME}-0-0")
    evict(f"{NAME}-1-1")
    namespace.wait_for(4, "pods", "shard")
    with pytest.raises(AssertionError, match="disruption budget"):
        evict(f"{NAME}-0-1")
    set_ready(namespace, f"{NAME}-0-0")
    wait_for_budgets(1, 0)
    evict(f"{NAME}-0-1")


def start_etcd(namespace, node, image, folder, is_secure):
    """As the host `etcd`. A secure one wants all of ETCD_SECRETS, which this makes."""
    url = f"{'https' if is_secure else 'http'}://etcd:2379"
    options = [f"--volume={volume}" for volume in etcd_volumes()]
    options += ["--network-alias=etcd", "--entrypoint=etcd", f"--env=ETCDCTL_ENDPOINTS={url}"]
    flags = ["--data-dir=/data/etcd", f"--advertise-client-urls={url}"]
    flags += [f"--listen-client-urls={url.replace('etcd', '0.0.0.0')}"]
    commands = []
    if is_secure:
        folder.mkdir()
        folder.chmod(0o755)
        key, cert = folder / "tls.key", folder / "tls.crt"
        # A certificate's name is a user to etcd. This one has no rights, so the password counts.
        request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=nobody"]
        run("openssl", *request, "-addext", "subjectAltName=DNS:etcd", "-keyout", key, "-out", cert)
        key.chmod(0o644)
        create = ["create", "secret", "generic"]
        files = [f"--from-file={file}" for file in (key, cert, f"ca.crt={cert}")]
        namespace.kubectl(*create, "etcd", *files)
        namespace.kubectl(*create, "login", "--from-literal=password=secret")
        options += [f"--volume={folder}:/tls:ro", "--env=ETCDCTL_CACERT=/tls/tls.crt"]
        options += ["--env=ETCDCTL_CERT=/tls/tls.crt", "--env=ETCDCTL_KEY=/tls/tls.key"]
        flags += ["--cert-file=/tls/tls.crt", "--key-file=/tls/tls.key"]
        flags += ["--client-cert-auth", "--trusted-ca-file=/tls/tls.crt"]
        commands = [
            "user add root:unused",
            "user add job:secret",
            "role add job",
            f"role grant-permission job --prefix readwrite /gradpool/{namespace.name}.{NAME}/",
            "user grant-role job job",
            "auth enable",
        ]
    etcd = node.run(*options, image, *flags)
    control = ["exec", etcd, "etcdctl"]
    poll(lambda: attempt("docker", *control, "endpoint", "health").returncode == 0, "etcd answers")
    for words in commands:
        docker(*control, *words.split())
    return etcd


@pytest.mark.parametrize(
    "values", [INSECURE | PAIRED, SECURE | with_etcd(**ETCD_SECRETS)], ids=["insecure", "secure"]
)
def test_its_pairs_train_through_a_rolling_update(helm, namespace, image, tmp_path, values):
    def is_ready(pod, container):
        probe = container_of(pod)["readinessProbe"]["exec"]["command"]
        return attempt("docker", "exec", container, *probe).returncode == 0

    def wait_until_ready(name):
        poll(lambda: is_ready(pods[name], daemons[name]), f"{name} is ready")
        set_ready(namespace, name)

    def replaced():
        now = pods_by_name(namespace, "--selector=app.kubernetes.io/component=shard")
        known = {pod["metadata"]["uid"] for pod in pods.values()}
        return {name: pod for name, pod in now.items() if pod["metadata"]["uid"] not in known}

    def wait_for_training():
        for worker in workers:
            before = output_of(worker).count('"accepted": true')
            poll(lambda w=worker, n=before: output_of(w).count('"accepted": true') > n + 2, "steps")

    make_secrets(namespace, tmp_path)
    values = values | {
        "image": {"repository": image, "tag": "latest"},
        # Any file that exists slows them.
        "worker": {"image": image, "command": ["one_hot", "train", "/"], "replicas": 2},
    }
    helm(values)
    with contextlib.ExitStack() as cleanup:
        node = Node(namespace, tmp_path, cleanup)
        etcd = start_etcd(namespace, node, image, tmp_path / "etcd", "caSecret" in values["etcd"])
        pods = {pod["metadata"]["name"]: pod for pod in namespace.wait_for(4, "pods", "shard")}
        first, second = ([f"{NAME}-{shard}-{i}" for shard in range(2)] for i in (1, 0))
        # The workers start while the first of their addresses has no daemon.
        daemons = {name: node.start(pods[name]) for name in first}
        workers = [node.start(pod) for pod in namespace.wait_for(2, "pods", "worker")]
        wait_for_training()

        # A daemon that listens, and that status names, is not ready if it cannot take over.
        unfit = copy.deepcopy(pods[second[1]])
        container_of(unfit)["args"].remove("--data-dir=/data")
        container_of(unfit)["args"].append("--in-memory")
        container_of(unfit)["env"].append({"name": "GRADPOOL_DATA_DIR", "value": ""})
        refused = node.start(unfit)
        poll(lambda: "catching up" in docker("exec", workers[0], "gradpool", "status"), "it shows")
        assert not is_ready(unfit, refused)
        docker("stop", refused)

        daemons |= {name: node.start(pods[name]) for name in second}
        for name in pods:
            wait_until_ready(name)
        docker("pause", etcd)
        for name in pods:
            poll(lambda name=name: not is_ready(pods[name], daemons[name]), f"{name} misses etcd")
        docker("unpause", etcd)
        for name in pods:
            wait_until_ready(name)

        helm(values | {"checkpointEvery": "59s"})
        for turn in first, second:
            poll(lambda turn=turn: replaced().keys() >= set(turn), f"{turn} are replaced")
            stopped = [daemons[name] for name in turn]
            docker("stop", *stopped)
            assert docker("wait", *stopped).split() == ["0", "0"]
            wait_for_training()
            new = replaced()
            assert new.keys() == set(turn), "it did not wait for the new pods to be ready"
            pods |= new
            daemons |= {name: node.start(pod) for name, pod in new.items()}
            for name in turn:
                wait_until_ready(name)
        wait_for_training()

        docker("stop", *workers)
        assert docker("wait", *workers).split() == ["0", "0"]
        weights = parse_weights(docker("exec", daemons[first[0]], "one_hot", "read"))
        pushes = parse_pushes("\n".join(docker("logs", worker) for worker in workers))
        assert setbacks(pushes) + faults(weights, pushes, undone=set()) == []
