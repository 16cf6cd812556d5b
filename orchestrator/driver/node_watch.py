"""What the driver knows of the cluster's nodes: which are leaving, and how many workers the others have room for."""

from orchestrator.cluster.backend import ClusterBackend
from orchestrator.driver.policy import RECENT_LOSS_S

_REFRESH_EVERY_S = 0.25


class NodeWatch:
    def __init__(self, backend: ClusterBackend) -> None:
        self.capacity = 0
        self._backend = backend
        self._used_nodes: set[str] = set()
        #: When each node that has had a worker was first seen to be draining or dead.
        self._lost_at: dict[str, float] = {}
        self._refreshed_at = backend.now()

    def add(self, node: str) -> None:
        self._used_nodes.add(node)

    def refresh(self, needs_capacity: bool) -> None:
        now = self._backend.now()
        if now - self._refreshed_at < _REFRESH_EVERY_S:
            return
        self._refreshed_at = now
        self.capacity = self._backend.capacity() if needs_capacity else 0
        for node in self._backend.leaving_nodes() & self._used_nodes:
            self._lost_at.setdefault(node, now)

    def is_leaving(self, node: str) -> bool:
        return node in self._lost_at

    def recent_losses(self) -> int:
        return sum(self._backend.now() - lost_at < RECENT_LOSS_S for lost_at in self._lost_at.values())
