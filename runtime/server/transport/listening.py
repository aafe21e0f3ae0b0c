"""The server's port, and its TLS."""

import socket
import ssl

from antiphon.scheduler.errors import InvalidInput
from antiphon.server.config import Config


def listen(config: Config) -> socket.socket:
    """Opens the port. That comes before the model loads, so that a port in use is reported at once."""
    tls_context(config)
    try:
        family = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)[0][0]
        listener = socket.create_server((config.host, config.port), family=family, backlog=4096)
    except (OSError, UnicodeError) as error:
        raise InvalidInput(f"cannot listen on {config.host} port {config.port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # or a peer that never reads again would keep its closed socket for ever
        milliseconds = min(round(config.limits.idle_seconds * 1000), 2**31 - 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    return listener


def tls_context(config: Config) -> ssl.SSLContext | None:
    if not config.tls_cert:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(config.tls_cert, config.tls_key, password="")  # with none, OpenSSL would prompt
    except OSError as error:
        files = " and ".join(filter(None, (config.tls_cert, config.tls_key)))
        cause = "they must be a PEM certificate and its unencrypted key" if isinstance(error, ssl.SSLError) else error
        raise InvalidInput(f"cannot use {files} for TLS: {cause}") from error
    return context


def url_of(config: Config, host: str, port: int) -> str:
    return f"{'https' if config.tls_cert else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
