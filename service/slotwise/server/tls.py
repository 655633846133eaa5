"""The gRPC listener's certificates."""

import ssl

import grpc

from slotwise.planner.errors import ConfigError
from slotwise.server.options import Options


def server_credentials(options: Options) -> grpc.ServerCredentials | None:
    cert, key, client_ca = options.tls_cert, options.tls_key, options.tls_client_ca
    if not (cert or key or client_ca):
        return None
    if not cert or not key:
        raise ConfigError("is required for TLS", "--tls-key" if cert else "--tls-cert")
    # gRPC would say only that it cannot listen.
    context, flag = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), "--tls-cert and --tls-key"
    try:
        context.load_cert_chain(cert, key, password="")
        flag = "--tls-client-ca"
        if client_ca:
            context.load_verify_locations(client_ca)
    except OSError as error:
        raise ConfigError(f"cannot be used as PEM files: {error.strerror}", flag) from None
    roots = client_ca.read_bytes() if client_ca else None
    return grpc.ssl_server_credentials([(key.read_bytes(), cert.read_bytes())], roots, require_client_auth=bool(roots))
