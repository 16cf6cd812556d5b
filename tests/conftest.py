import os
import pkgutil
from pathlib import Path

import pytest

# Ray reads these when it is imported. The first keeps it on loopback.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 - by default, the other test process would starve them
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.pop("RAY_ADDRESS", None)
os.environ["PYTHONPATH"] = str(Path(__file__).parent.parent)
pytest.register_assert_rewrite("tests.support")

from hypothesis import settings  # noqa: E402

from tests.support.runs import ROOT, Case  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def models_built_in_this_process(monkeypatch):
    """A child process takes seconds to import torch. The tests that run `shardwise plan` as a command have one."""
    for module in ("orchestrator.job.torchrec_tables", "orchestrator.sizing.model_size"):
        monkeypatch.setattr(f"{module}.call_in_child", lambda name, *values: pkgutil.resolve_name(name)(*values))


@pytest.fixture
def case(tmp_path):
    return Case(tmp_path)


@pytest.fixture
def public_data():
    folder = Path(os.environ.get("SHARDWISE_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the public data sets are absent; set SHARDWISE_DATA to their folder")
    return folder
