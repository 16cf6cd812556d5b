"""Runs the app on a socket, which other machines can reach only with a token or with the user's consent."""

import ipaddress
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from orchestrator.errors import UserError, warn
from orchestrator.serving.server import TOKEN_VARIABLE

if TYPE_CHECKING:
    from fastapi import FastAPI

_SHUTDOWN_S = 15


def check_access(host: str, token: str | None, needs_no_token: bool) -> None:
    if token and needs_no_token:
        raise UserError(f"{TOKEN_VARIABLE} is set, and --no-token says that there is none. Remove one of them.")
    if not (token or needs_no_token or _is_loopback(host)):
        raise UserError(
            f"Other machines could reach --host {host}. Set the environment variable {TOKEN_VARIABLE} to a secret that "
            "requests must carry, or add --no-token if something else controls access."
        )


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def listen(host: str, port: int, build: "Callable[[], FastAPI]") -> None:
    """Serves until SIGINT or SIGTERM. The port is taken first, since loading a model may take long."""
    import uvicorn

    with _bound_socket(host, port) as bound:
        app = build()
        bound.listen()
        shown = f"[{host}]" if ":" in host else host
        warn(f"Serving on http://{shown}:{bound.getsockname()[1]}, with the API's documentation at /docs.")
        config = uvicorn.Config(app, log_level="warning", access_log=False, timeout_graceful_shutdown=_SHUTDOWN_S)
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([bound])


def _bound_socket(host: str, port: int) -> socket.socket:
    # Only a socket that names TCP as its protocol gets TCP_NODELAY from asyncio.
    bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        bound.bind((host, port))
    except OSError as error:
        bound.close()
        raise UserError(
            f"{host}:{port} cannot be listened on: {error.strerror}. Choose another host or port."
        ) from None
    return bound
