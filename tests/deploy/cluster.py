"""A real control plane with no nodes: pods are admitted and stored, but never run."""

import json
import secrets
import subprocess
from contextlib import ExitStack, contextmanager

import yaml

from tests.commands import eventually
from tests.deploy.programs import free_port, running


class Kubectl:
    def __init__(self, folder, namespace="default"):
        self.folder = folder
        self.namespace = namespace

    def attempt(self, *arguments, manifest=None):
        where = f"--kubeconfig={self.folder}/kubeconfig", f"--cache-dir={self.folder}/cache", f"-n={self.namespace}"
        text = manifest and json.dumps(manifest)
        return subprocess.run(["kubectl", *where, *arguments], input=text, capture_output=True, text=True, timeout=120)

    def __call__(self, *arguments, manifest=None):
        result = self.attempt(*arguments, manifest=manifest)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def get(self, *arguments):
        return json.loads(self("get", *arguments, "--output=json"))

    def new_namespace(self, name, pod_security="privileged"):
        metadata = {"name": name, "labels": {"pod-security.kubernetes.io/enforce": pod_security}}
        self("create", "-f-", manifest={"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        return Kubectl(self.folder, name)


def kustomize(folder):
    result = subprocess.run(["kubectl", "kustomize", folder], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    return list(yaml.safe_load_all(result.stdout))


@contextmanager
def control_plane(folder):
    port, token = free_port(), secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "apiserver.crt"}
    kubeconfig = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(yaml.safe_dump(kubeconfig))
    kubectl = Kubectl(folder)
    # etcd wants a Unix socket's name to look like host:port.
    etcd = (
        "--listen-client-urls=unix://etcd:1",
        "--advertise-client-urls=unix://etcd:1",
        "--listen-peer-urls=unix://etcd:2",
    )
    apiserver = (
        "--etcd-servers=unix://etcd:1",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        f"--secure-port={port}",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--cert-dir=.",
        "--token-auth-file=tokens.csv",
        "--authorization-mode=RBAC",
        "--service-account-issuer=test",
        "--service-account-key-file=apiserver.key",
        "--service-account-signing-key-file=apiserver.key",
        "--disable-admission-plugins=ServiceAccount",
    )
    controllers = (
        "--kubeconfig=kubeconfig",
        "--controllers=deployment,replicaset",
        "--leader-elect=false",
        "--secure-port=0",
    )
    with ExitStack() as stack:
        etcd_alive = stack.enter_context(running(folder, "etcd", *etcd))
        apiserver_alive = stack.enter_context(running(folder, "kube-apiserver", *apiserver))

        def is_ready():
            etcd_alive()
            apiserver_alive()
            return kubectl.attempt("get", "--raw=/readyz").returncode == 0

        eventually(is_ready, 180, 1)
        stack.enter_context(running(folder, "kube-controller-manager", *controllers))
        yield kubectl
