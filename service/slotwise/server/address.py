"""The TCP addresses that both listeners take."""


def split_host_port(address: str) -> tuple[str, int] | None:
    """None unless the address is host:port."""
    host, _, port = address.rpartition(":")
    return (host, int(port)) if host and port.isdecimal() and int(port) < 2**16 else None
