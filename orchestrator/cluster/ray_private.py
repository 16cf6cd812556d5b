"""Every private or experimental name of Ray that Shardwise uses. `tests/test_ray_private.py` covers each."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import ray
from ray.experimental import internal_kv

_NAMESPACE = b"shardwise"


def draining_nodes() -> set[str]:
    return set(ray._private.state.state.get_draining_nodes())


def in_own_sessions() -> AbstractContextManager[Any]:
    """Ray processes started inside miss the signals sent to our process group, so they last until we have saved."""
    services = ray._private.services
    return mock.patch.object(services, "ConsolePopen", partial(services.ConsolePopen, start_new_session=True))


@contextmanager
def keeping_signal_handlers() -> Iterator[None]:
    """`ray.init` inside leaves SIGTERM alone.

    Ray has two handlers. The one in Python exits at once, and the one in C++ aborts the process three seconds later.
    Either would end a run before it has saved.
    """
    with (
        mock.patch.object(ray._private.utils, "set_sigterm_handler", lambda _: None),
        mock.patch.object(ray._private.ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
        yield


@contextmanager
def on_its_own() -> Iterator[None]:
    """For a Ray on loopback with a token of its own, in a process that may use another before or after it.

    Ray reads the switch for loopback when it is imported, and its token only once.
    """
    tokens = ray._raylet.AuthenticationTokenLoader.instance()
    tokens.reset_cache()
    try:
        with mock.patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False):
            yield
    finally:
        tokens.reset_cache()


def mute_cluster_messages() -> None:
    """Ray prints pages of a dead node's log, even with `log_to_driver` off. The driver says it in a line."""
    assert hasattr(ray._private.worker, "_worker_logs_enabled")
    ray._private.worker._worker_logs_enabled = False


def can_launch_gpus() -> bool:
    """Whether the autoscaler knows a node type with GPUs, even if no such node is up."""
    config = ray._private.state.state.get_cluster_config()
    return config is not None and any(
        group.resources.get("GPU", 0) > 0 and group.max_count != 0 for group in config.node_group_configs
    )


class RayRendezvousStore:
    """A board in the key-value store of Ray's head."""

    def __init__(self, name: str) -> None:
        self._prefix = f"{name}/"

    def post(self, key: str, value: bytes) -> None:
        internal_kv._internal_kv_put((self._prefix + key).encode(), value, namespace=_NAMESPACE)

    def read(self, prefix: str) -> dict[str, bytes]:
        keys = internal_kv._internal_kv_list((self._prefix + prefix).encode(), namespace=_NAMESPACE)
        client = internal_kv.internal_kv_get_gcs_client()
        found = client.internal_kv_multi_get(keys, _NAMESPACE) if keys else {}
        return {key.decode().removeprefix(self._prefix): value for key, value in found.items()}

    def wipe(self, prefix: str) -> None:
        internal_kv._internal_kv_del((self._prefix + prefix).encode(), del_by_prefix=True, namespace=_NAMESPACE)
