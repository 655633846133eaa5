"""The TCP addresses that both listeners take."""

import ipaddress


def split_host_port(address: str) -> tuple[str, int] | None:
    """None unless the address is host:port."""
    host, _, port = address.rpartition(":")
    return (host, int(port)) if host and port.isdecimal() and int(port) < 2**16 else None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
