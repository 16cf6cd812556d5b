"""Several real Ray nodes on this machine, on loopback."""

import os
import secrets
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

from orchestrator.control.commands import read_status
from orchestrator.errors import UserError


@contextmanager
def ray_nodes(*cpus, dashboard=False):
    """A head with no CPUs of its own, and a node for each of `cpus`."""
    from ray.cluster_utils import Cluster

    with tempfile.TemporaryDirectory(prefix="sw-", dir="/tmp", ignore_cleanup_errors=True) as home:
        # With this file in its home, the head does not ask the cloud metadata addresses where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        token = os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # Ray reads it once a process
        with mock.patch.dict(os.environ, HOME=home, RAY_TMPDIR=home, RAY_AUTH_TOKEN=token):
            head = {"num_cpus": 0, "include_dashboard": dashboard}
            if dashboard:
                head |= {"dashboard_port": free_port(), "dashboard_agent_listen_port": free_port()}
            cluster = Cluster(initialize_head=True, head_node_args=head, shutdown_at_exit=False)
            try:
                for count in cpus:
                    cluster.add_node(num_cpus=count, wait=False)
                yield cluster
            finally:
                started = _descendants(cluster)
                for node in cluster.list_all_nodes():
                    node.kill_all_processes(check_alive=False, allow_graceful=False)
                for process in started:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()


def _descendants(cluster):
    found = []
    for node in cluster.list_all_nodes():
        for infos in node.all_processes.values():
            with suppress(psutil.NoSuchProcess):
                found += psutil.Process(infos[0].process.pid).children(recursive=True)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def driver(command, log, **options):
    """`shardwise train` in the background, in a process group of its own as under a shell."""
    with open(log, "a") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True, **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        print(Path(log).read_text()[-6000:])


def status_of(store):
    try:
        return read_status(store)
    except UserError:
        return {"state": "not yet", "step": 0, "workers": []}


def pids_of(store):
    return [worker["pid"] for worker in status_of(store)["workers"]]


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def pending_demand(cluster):
    """How many bundles of resources the autoscaler is being asked for."""
    from ray.autoscaler.v2.sdk import get_cluster_status

    demands = get_cluster_status(cluster.gcs_address).resource_demands.ray_task_actor_demand
    return sum(bundle.count for demand in demands for bundle in demand.bundles_by_count)
