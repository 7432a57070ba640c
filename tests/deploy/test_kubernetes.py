"""The manifests, against a real API server. No pod runs."""

import contextlib
import json
import os
import secrets

import pytest

from deploy.deployment import (
    OPENAI,
    free_port,
    is_listening,
    manifest,
    manifests,
    pod_spec,
    replaced,
    run,
    running,
    succeeds,
)
from support import manual
from support.checkout import ROOT, needs_checkout
from support.gateway import running_gateway, save_scripted
from support.wire import wait_until

pytestmark = needs_checkout

STRICTLY = ("--validate=strict", "--warnings-as-errors")


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory, certificates):
    """The start of a command line for an API server that has the manifests' namespace."""
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(16)
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    (folder / "config").touch()
    etcd_port, port = free_port(), free_port()
    etcd_url, peer_url = f"http://127.0.0.1:{etcd_port}", f"http://127.0.0.1:{free_port()}"
    pair = certificates.server
    kubectl = ["kubectl", f"--kubeconfig={folder}/config", f"--cache-dir={folder}/cache"]
    kubectl += [f"--server=https://127.0.0.1:{port}", f"--token={token}", "--namespace=kernelwire"]
    kubectl += [f"--certificate-authority={certificates.ca}"]

    with contextlib.ExitStack() as stack:
        etcd = stack.enter_context(
            running(
                *("etcd", f"--data-dir={folder}/etcd", f"--initial-cluster=default={peer_url}"),
                *(f"--listen-client-urls={etcd_url}", f"--advertise-client-urls={etcd_url}"),
                *(f"--listen-peer-urls={peer_url}", f"--initial-advertise-peer-urls={peer_url}"),
            )
        )
        wait_until(lambda: is_listening(etcd, etcd_port))
        server = stack.enter_context(
            running(
                *("kube-apiserver", f"--etcd-servers={etcd_url}", f"--secure-port={port}"),
                *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
                *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.96.0.0/24"),
                *(f"--tls-cert-file={pair.cert}", f"--tls-private-key-file={pair.key}"),
                f"--token-auth-file={folder}/tokens",
                "--service-account-issuer=test",
                f"--service-account-key-file={pair.cert}",
                f"--service-account-signing-key-file={pair.key}",
            )
        )
        stack.callback(server.kill)  # It takes its time over SIGTERM.
        wait_until(
            lambda: is_listening(server, port) and succeeds(*kubectl, "get", "--raw=/readyz")
        )
        run(*kubectl, "apply", "-f", ROOT / "kubernetes/namespace.yaml")
        run(*kubectl, "create", "serviceaccount", "default")  # A controller's job.
        yield kubectl


def pod(spec):
    return json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": spec})


def test_the_manifests_apply(kubectl):
    applied = run(*kubectl, "apply", *STRICTLY, "-k", ROOT / "kubernetes")
    assert len(applied.splitlines()) == len(manifests())


def test_the_manuals_overlay_applies(kubectl, tmp_path):
    [overlay] = manual.blocks("deploying.md", "yaml")
    base = os.path.relpath(ROOT / "kubernetes", tmp_path)
    (tmp_path / "kustomization.yaml").write_text(overlay.replace("../kubernetes", base))
    applied = run(*kubectl, "apply", *STRICTLY, "--dry-run=server", "-o", "json", "-k", tmp_path)
    assert "--model_dir=/models" in applied
    assert "registry.example/kernelwire:0.1.0" in applied
    assert "registry.example/kernelwire-gateway:1.13.0" in applied


@pytest.mark.parametrize(
    "deployment", ["kernelwire-server", "kernelwire-proxy", "kernelwire-gateway"]
)
def test_pods_pass_restricted_security(kubectl, deployment):
    spec = pod_spec(deployment, OPENAI) | {"serviceAccountName": "default"}
    run(*kubectl, "create", *STRICTLY, "--dry-run=server", "-f-", input=pod(spec))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [({"securityContext": {}}, "violates PodSecurity"), ({"tolerances": []}, "unknown field")],
)
def test_a_faulty_pod_would_be_refused(kubectl, change, complaint):
    spec = pod_spec("kernelwire-server") | change
    with pytest.raises(AssertionError, match=complaint):
        run(*kubectl, "create", *STRICTLY, "--dry-run=server", "-f-", input=pod(spec))


@pytest.mark.cpu
def test_the_gateway_finds_a_servers_pod(kubectl, start_server, tmp_path, monkeypatch):
    server = start_server(f"--model_dir={save_scripted(tmp_path / 'm')}")
    host, port = server.address.split(":")
    template = manifest("Deployment", "kernelwire-server", OPENAI)["spec"]["template"]
    described = json.loads(pod(template["spec"]))
    described["metadata"] |= {"name": "server", "labels": template["metadata"]["labels"]}
    run(*kubectl, "create", "-f-", input=json.dumps(described))
    ready = {"phase": "Running", "podIP": host, "conditions": [{"type": "Ready", "status": "True"}]}
    run(
        *kubectl, "patch", "pod/server", "--subresource=status", "-p", json.dumps({"status": ready})
    )

    access = dict(flag.removeprefix("--").split("=", 1) for flag in kubectl[1:])
    cluster = {name: access[name] for name in ("server", "certificate-authority")}
    config = {
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "u", "user": {"token": access["token"]}}],
        "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "x",
    }
    (tmp_path / "config").write_text(json.dumps(config))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    # It must find no other cluster, and no proxy.
    for name in ("KUBERNETES_SERVICE_HOST", "HTTPS_PROXY", "https_proxy"):
        monkeypatch.delenv(name, raising=False)
    [container] = pod_spec("kernelwire-gateway", OPENAI)["containers"]
    own = [each for each in container["args"] if not each.startswith(("--host", "--port", "--api"))]
    with running_gateway([], replaced(" ".join(own), {"50052": port}).split()) as api:
        reply = api.completions.create(model="m", prompt="?", max_tokens=3, temperature=0)
    assert reply.choices[0].text == "one"


def test_a_pod_has_time_to_drain():
    spec = pod_spec("kernelwire-server")
    [container] = spec["containers"]
    flags = dict(argument.split("=") for argument in container["args"][1:])
    stopping = int(flags["--lease_grace_seconds"]) + int(flags["--drain_seconds"]) + 1
    waiting = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert spec["terminationGracePeriodSeconds"] > waiting + stopping


def test_every_selector_finds_its_pods():
    deployments = [each for each in manifests(OPENAI) if each["kind"] == "Deployment"]
    labels = [each["spec"]["template"]["metadata"]["labels"] for each in deployments]
    for each in manifests(OPENAI):
        if selector := each.get("spec", {}).get("selector"):
            assert selector.get("matchLabels", selector) in labels
    target = manifest("HorizontalPodAutoscaler", "kernelwire")["spec"]["scaleTargetRef"]
    assert "replicas" not in manifest(target["kind"], target["name"])["spec"]
