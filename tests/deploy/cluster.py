"""The manifests' servers and proxy on loopback, with a mock of the cluster's DNS."""

import contextlib
import os
import shutil
import socket
import socketserver
import struct
import threading
from pathlib import Path

from deploy.deployment import (
    free_port,
    is_listening,
    manifest,
    pod_spec,
    replaced,
    require,
    running,
)
from support.servers import Server
from support.wire import wait_until

DOMAIN = "kernelwire.svc.cluster.local"
NAME = "kernelwire.kernelwire.svc"


class Dns(socketserver.UDPServer):
    """Answers for the manifests' headless services as Kubernetes would, given `pods`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self.pods = {}  # Whether each address is ready.
        self.questions = set()
        self._lists_unready = {
            f"{name}.{DOMAIN}": manifest("Service", name)["spec"].get("publishNotReadyAddresses")
            for name in ("kernelwire-ready", "kernelwire-all")
        }

    def finish_request(self, request, client_address):
        query, labels, end = request[0], [], 12
        while length := query[end]:
            labels.append(query[end + 1 : end + 1 + length].decode())
            end += 1 + length
        name = ".".join(labels)
        self.questions.add(name)
        answers = [
            # A pointer to the question's name, type A, class IN, a TTL and the address.
            struct.pack(">HHHIH", 0xC00C, 1, 1, 1, 4) + socket.inet_aton(address)
            for address, is_ready in self.pods.copy().items()
            if name in self._lists_unready and (is_ready or self._lists_unready[name])
        ]
        flags = 0x8180 if answers else 0x8183  # The second says that there is no such name.
        header = query[:2] + struct.pack(">HHHHH", flags, 1, len(answers), 0, 0)
        self.socket.sendto(header + query[12 : end + 5] + b"".join(answers), client_address)


class Cluster(contextlib.ExitStack):
    """Only addresses, paths and the device differ from the manifests."""

    def __init__(self, folder, authority, tokens):
        super().__init__()
        self._folder = folder
        self._port = free_port()  # Every replica's, each on an address of its own.
        self.replicas = []
        pair = authority.issue(f"/CN={NAME}", f"DNS:{NAME}")
        secrets = {"tls/tls.crt": pair.cert, "tls/tls.key": pair.key, "tls/ca.crt": authority.cert}
        for name, source in (secrets | {"tokens/tokens": tokens.file}).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).symlink_to(source)

        self.dns = self.enter_context(Dns())
        threading.Thread(target=self.dns.serve_forever, args=[0.05]).start()
        self.callback(self.dns.shutdown)

    def add_replica(self, *flags):
        host = f"127.0.0.{2 + len(self.replicas)}"
        [container] = pod_spec("kernelwire-server")["containers"]
        program, *arguments = replaced(
            "\n".join(container["args"]),
            {
                "0.0.0.0:50051": f"{host}:{self._port}",
                "0.0.0.0:9090": f"{host}:0",
                "/etc/kernelwire": self._folder,
                "--device=cuda": "--device=cpu",
            },
        ).splitlines()
        command = replaced("\n".join(container["command"]), {"50051": self._port}).splitlines()
        wrapper = ["env", f"POD_IP={host}", *command]
        replica = Server("cpu", [*arguments, *flags], wrapper, self._folder / host, program)
        self.callback(replica.process.wait)
        self.callback(replica.process.kill)
        self.replicas.append(replica)
        self.dns.pods[host] = True
        return replica

    def mark_unready(self, replica):
        self.dns.pods[replica.address.partition(":")[0]] = False

    def delete(self, replica):
        del self.dns.pods[replica.address.partition(":")[0]]

    def start_proxy(self, changes=()):
        """Returns its address. `changes` maps parts of its configuration to what replaces them."""
        require("nginx")
        port, inner_port = free_port(), free_port()
        config = replaced(
            manifest("ConfigMap", "kernelwire-proxy")["data"]["proxy.conf"],
            {
                "kube-dns.kube-system.svc.cluster.local": f"127.0.0.1:{self.dns.server_address[1]}",
                ":50051": f":{self._port}",
                "listen 8443": f"listen 127.0.0.1:{port}",
                "/etc/kernelwire": self._folder,
                "127.0.0.1:8444": f"127.0.0.1:{inner_port}",
                "/run/nginx": self._folder,
                **dict(changes),
            },
        )
        # The image has this module built in.
        module = Path(shutil.which("nginx")).parents[1] / "lib/nginx/modules/ngx_stream_module.so"
        if module.exists():
            config = f"load_module {module};\n{config}"
        if os.geteuid() == 0:  # Its workers would become a user who may not exist.
            config += "user root;\n"
        (self._folder / "proxy.conf").write_text(config)
        [container] = pod_spec("kernelwire-proxy")["containers"]
        command = replaced("\n".join(container["command"]), {"/etc/kernelwire/proxy": self._folder})
        proxy = self.enter_context(running(*command.splitlines()))
        wait_until(lambda: is_listening(proxy, port))
        return f"127.0.0.1:{port}"
