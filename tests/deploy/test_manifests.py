"""The manifests, as Kustomize builds them and a real API server takes them."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import yaml

from slotwise.client import Config
from tests.commands import eventually, needs
from tests.deploy.cluster import control_plane, kustomize
from tests.deploy.programs import DEPLOY

pytestmark = [needs(program) for program in ("kubectl", "kube-apiserver", "kube-controller-manager", "etcd")]
KUSTOMIZATIONS = [DEPLOY / "observer", DEPLOY / "monitoring", *sorted((DEPLOY / "examples").iterdir())]
RESTRICTED = {
    "runAsNonRoot": True,
    "runAsUser": 1000,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as kubectl:
        yield kubectl


@pytest.fixture
def clone(tmp_path):
    """A copy of deploy/ that a test may edit."""
    return shutil.copytree(DEPLOY, tmp_path / "deploy")


def deployment(*containers, name="theirs", labels=None, **pod):
    template = {"metadata": {"labels": {"app": name}}, "spec": {"containers": list(containers), **pod}}
    spec = {"selector": {"matchLabels": {"app": name}}, "template": template}
    metadata = {"name": name, "labels": labels or {"app": name}}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}


def with_sidecar(clone, *manifests):
    (clone.parent / "theirs.yaml").write_text(yaml.safe_dump_all(manifests))
    (clone.parent / "kustomization.yaml").write_text("resources: [theirs.yaml]\ncomponents: [deploy/sidecar]")
    return kustomize(clone.parent)


def pod_of(manifests):
    (template,) = (each["spec"]["template"] for each in manifests if each["kind"] == "Deployment")
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": template["spec"]}


def by_name(items):
    return {item["name"]: item for item in items}


def test_the_api_server_accepts_every_manifest(cluster):
    crds = Path(__file__).with_name("crds.yaml")
    cluster("apply", "-f", crds)
    eventually(lambda: cluster.attempt("get", "podmonitors,prometheusrules").returncode == 0, 120, 1)
    strictly = "apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors"
    for folder in KUSTOMIZATIONS:
        assert "created" in cluster(*strictly, "-k", folder)
    assert "created" in cluster(*strictly, "-f", DEPLOY / "examples/vllm/podmonitor.yaml")

    misspelt = yaml.safe_load((DEPLOY / "monitoring/podmonitor.yaml").read_text().replace("interval", "period"))
    assert "unknown field" in cluster.attempt(*strictly, "-f-", manifest=misspelt).stderr


def test_the_sidecar_and_the_observer_pass_restricted_pod_security(cluster, clone):
    kubectl = cluster.new_namespace("restricted", pod_security="restricted")
    worker = {"name": "llm", "image": "llm", "securityContext": RESTRICTED}
    for pod in pod_of(with_sidecar(clone, deployment(worker))), pod_of(kustomize(DEPLOY / "observer")):
        kubectl("create", "--dry-run=server", "-f-", manifest=pod)
        for field in RESTRICTED.keys() - {"runAsUser"}:
            lax = copy.deepcopy(pod)
            del lax["spec"].get("initContainers", lax["spec"]["containers"])[0]["securityContext"][field]
            refusal = kubectl.attempt("create", "--dry-run=server", "-f-", manifest=lax).stderr
            assert 'violates PodSecurity "restricted' in refusal
            assert '"slotwise"' in refusal


def test_a_guaranteed_pod_stays_guaranteed(cluster, clone):
    worker = {"name": "llm", "image": "llm", "resources": {"limits": {"cpu": 8, "memory": "64Gi"}}}
    pod = pod_of(with_sidecar(clone, deployment(worker)))
    admitted = json.loads(cluster("create", "--dry-run=server", "--output=json", "-f-", manifest=pod))
    assert admitted["status"]["qosClass"] == "Guaranteed"
    # The kubelet pins a whole number of CPUs, and under full-pcpus-only refuses one that is not whole cores.
    (sidecar,) = (each for each in admitted["spec"]["initContainers"] if each["name"] == "slotwise")
    assert sidecar["resources"]["requests"]["cpu"].endswith("m")


def mounted_buckets(kubectl, name):
    """The file that the Deployment's new pods find at VLLM_BUCKETING_FROM_FILE."""
    pod = kubectl.get("deployment", name)["spec"]["template"]["spec"]
    worker = pod["containers"][0]
    path = Path(by_name(worker["env"])["VLLM_BUCKETING_FROM_FILE"]["value"])
    (volume,) = (mount["name"] for mount in worker["volumeMounts"] if mount["mountPath"] == str(path.parent))
    return kubectl.get("configmap", by_name(pod["volumes"])[volume]["configMap"]["name"])["data"][path.name]


def test_a_canary_is_promoted_and_rollout_undo_restores_the_old_buckets(cluster, clone):
    kubectl, stable, canary = cluster.new_namespace("rollout"), clone / "examples/stable", clone / "examples/canary"
    old, new = (stable / "buckets.txt").read_text(), "(1, 2048, 31)\n(128, 1, 4096)\n"

    def apply(folder, num_revisions):
        kubectl("apply", "-k", folder)
        eventually(lambda: len(kubectl.get("replicasets")["items"]) == num_revisions, 120, 0.5)

    apply(stable, 1)
    (canary / "buckets.txt").write_text(new)
    apply(canary, 2)
    assert (mounted_buckets(kubectl, "vllm"), mounted_buckets(kubectl, "vllm-canary")) == (old, new)
    served = ",".join(map("=".join, kubectl.get("service", "vllm")["spec"]["selector"].items()))
    eventually(lambda: len(kubectl.get("pods", "--selector", served)["items"]) == 4, 120, 0.5)

    (stable / "buckets.txt").write_text(new)
    apply(stable, 3)
    kubectl("delete", "-k", canary)
    assert mounted_buckets(kubectl, "vllm") == new
    kubectl("get", "service", "vllm")

    kubectl("rollout", "undo", "deployment/vllm")
    assert mounted_buckets(kubectl, "vllm") == old
    name = kubectl.get("configmaps")["items"][0]["metadata"]["name"]
    assert "immutable" in kubectl.attempt("patch", "configmap", name, '--patch={"data": {"buckets.txt": ""}}').stderr


def test_the_component_adds_to_a_deployment_and_changes_nothing_else(clone):
    variable, mount = {"name": "HF_HOME", "value": "/models"}, {"name": "models", "mountPath": "/models"}
    worker = {"name": "mistral-7b", "image": "llm", "env": [variable], "volumeMounts": [mount]}
    proxy, download = {"name": "a-proxy", "image": "proxy"}, {"name": "download", "image": "download"}
    volume = {"name": "models", "emptyDir": {}}
    theirs = deployment(worker, proxy, initContainers=[download], volumes=[volume], securityContext={"runAsUser": 0})
    router = deployment(proxy, name="router", labels={"slotwise": "skip"})

    patched, skipped = sorted(with_sidecar(clone, theirs, router), key=lambda each: each["metadata"]["name"])[::-1]

    assert skipped == router
    template = patched["spec"]["template"]
    pod = template["spec"]
    sidecar, worker = pod["initContainers"].pop(0), pod["containers"][0]
    assert sidecar["restartPolicy"] == "Always"
    assert [key for key in sidecar if key.endswith("Probe")] == []
    assert sidecar["securityContext"]["runAsUser"] != 0
    assert by_name(sidecar["env"])["SLOTWISE_HTTP_TOKEN"]["valueFrom"]["secretKeyRef"]["optional"]
    address, shared = worker["env"].pop(0)["value"], worker["volumeMounts"].pop(0)
    assert address == f"unix://{shared['mountPath']}/grpc.sock"
    assert f"SLOTWISE_GRPC={address} " in (DEPLOY / "Dockerfile").read_text()
    assert by_name(sidecar["volumeMounts"])[shared["name"]]["mountPath"] == shared["mountPath"]
    del template["metadata"]["labels"]["slotwise"], pod["volumes"][:2]
    assert patched == theirs


@pytest.mark.parametrize("folder", ["examples/cuda", "observer"])
def test_the_pod_monitor_finds_the_pod_under_the_name_that_alerts_use(folder):
    monitor = yaml.safe_load((DEPLOY / "monitoring/podmonitor.yaml").read_text())["spec"]
    (match,), (endpoint,) = monitor["selector"]["matchExpressions"], monitor["podMetricsEndpoints"]
    (template,) = (each["spec"]["template"] for each in kustomize(DEPLOY / folder) if each["kind"] == "Deployment")
    assert template["metadata"]["labels"][match["key"]] in match["values"]
    containers = by_name(template["spec"]["containers"] + template["spec"].get("initContainers", []))
    assert endpoint["port"] in by_name(containers["slotwise"]["ports"])


def test_new_capture_sizes_make_a_new_pod_template(clone):
    folder = clone / "examples/stable"
    text = (folder / "kustomization.yaml").read_text().replace("gaudi", "cuda")
    text = text.replace("buckets.txt", "capture-sizes.json").replace("buckets", "capture-sizes")
    (folder / "kustomization.yaml").write_text(text)
    names = set()
    for sizes in [1, 8], [1, 6]:
        (folder / "capture-sizes.json").write_text(json.dumps({"cudagraph_capture_sizes": sizes}))
        manifests = kustomize(folder)
        worker = pod_of(manifests)["spec"]["containers"][0]
        assert worker["args"][-1] == "--compilation-config=$(COMPILATION_CONFIG)"
        source = by_name(worker["env"])["COMPILATION_CONFIG"]["valueFrom"]["configMapKeyRef"]
        (data,) = (each["data"] for each in manifests if each["metadata"]["name"] == source["name"])
        assert json.loads(data[source["key"]])["cudagraph_capture_sizes"] == sizes
        names.add(source["name"])
    assert len(names) == 2


@pytest.mark.parametrize("track", ["stable", "canary"])
def test_the_example_bucket_files_load(track):
    file = DEPLOY / "examples" / track / "buckets.txt"
    config = Config(profile="gaudi", num_blocks=4096, max_model_len=4096, max_num_seqs=128, bucket_file=file)
    assert (128, 1, 4096) in config.decode_buckets
