"""Certificates and tokens for tests, made on the spot so that no key is ever committed."""

import secrets
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import grpc
import pytest

TENANTS = ("alice", "bob")


class Pair(NamedTuple):
    cert: Path
    key: Path


class Authority:
    """A certificate authority with its files in `folder`."""

    def __init__(self, folder):
        if not shutil.which("openssl"):
            pytest.skip("openssl is not installed")
        self._folder = folder
        self._own = self._make("/CN=test authority", "-addext", "basicConstraints=CA:TRUE")
        self.cert = self._own.cert

    def issue(self, subject, alternative_names=""):
        """`subject` is as in "/CN=alice", and `alternative_names` as in "DNS:localhost"."""
        options = ["-CA", self._own.cert, "-CAkey", self._own.key]
        if alternative_names:
            options += ["-addext", f"subjectAltName={alternative_names}"]
        return self._make(subject, *options)

    def issue_for_loopback(self):
        return self.issue("/CN=localhost", "DNS:localhost,IP:127.0.0.1")

    def _make(self, subject, *options):
        stem = self._folder / secrets.token_hex(4)
        pair = Pair(stem.with_suffix(".pem"), stem.with_suffix(".key"))
        command = ["openssl", "req", "-x509", "-config", "/dev/null", "-utf8", "-subj", subject]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        command += ["-out", pair.cert, "-keyout", pair.key, *options]
        made = subprocess.run(command, capture_output=True, text=True, check=False)
        assert made.returncode == 0, made.stderr
        return pair


class Tokens:
    """A token for each of TENANTS, as `tokens["alice"]`, and the `flags` of a server with them."""

    def __init__(self, folder):
        self._tokens = {tenant: secrets.token_hex(16) for tenant in TENANTS}
        self.file = folder / "tokens"
        self.file.write_text("".join(f"{name} {token}\n" for name, token in self._tokens.items()))
        self.flags = [f"--token_file={self.file}"]

    def __getitem__(self, tenant):
        return self._tokens[tenant]

    def metadata(self, tenant):
        return [("authorization", f"Bearer {self[tenant]}")]


class Certificates:
    """An `authority`, the `server` on loopback, and `clients["alice"]` for each of TENANTS."""

    def __init__(self, folder):
        self.authority = Authority(folder)
        self.ca = self.authority.cert
        self.server = self.authority.issue_for_loopback()
        self.clients = {tenant: self.authority.issue(f"/CN={tenant}") for tenant in TENANTS}
        self.tls_flags = [f"--tls_cert={self.server.cert}", f"--tls_key={self.server.key}"]
        self.mutual_tls_flags = [*self.tls_flags, f"--tls_client_ca={self.ca}"]

    def channel(self, address, client=None):
        """A stock gRPC channel that trusts the authority, and shows the pair `client` if given."""
        own = [client.key.read_bytes(), client.cert.read_bytes()] if client else []
        return grpc.secure_channel(
            address, grpc.ssl_channel_credentials(self.ca.read_bytes(), *own)
        )
