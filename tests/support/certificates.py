"""Certificates for TLS, made with the openssl command."""

import ssl
import subprocess

NAMES = "IP:127.0.0.1,IP:127.0.0.2,DNS:api.test"


def make_certificate(directory, name, issuer=None):
    """Write NAME.crt and NAME.key. Each can serve as a CA, a server's and a client's."""
    command = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name}"
    command += f" -keyout {name}.key -out {name}.crt -addext subjectAltName={NAMES}"
    command += f" -CA {issuer}.crt -CAkey {issuer}.key" if issuer else ""
    subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)


def make_bare_certificate(directory, name, subject, issuer=None):
    """As `make_certificate`, but with no key ids, and only one without an issuer is a CA."""
    (directory / "empty.cnf").touch()
    command = (
        f"openssl req -x509 -config empty.cnf -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={subject}"
    )
    command += (
        f" -keyout {name}.key -out {name}.crt -addext subjectKeyIdentifier=none -addext authorityKeyIdentifier=none"
    )
    if issuer:
        command += f" -CA {issuer}.crt -CAkey {issuer}.key -addext subjectAltName={NAMES}"
    else:
        command += " -addext basicConstraints=critical,CA:true"
    subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)


def server_context(directory, name):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / f"{name}.crt", directory / f"{name}.key")
    return context


def kubeconfig(server, user=None, **cluster):
    return {
        "current-context": "it",
        "contexts": [{"name": "other", "context": {}}, {"name": "it", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": {"server": server, "certificate-authority": "ca.crt", **cluster}}],
        "users": [{"name": "u", "user": user or {}}],
    }
