"""`make bench`: every benchmark, one after the other, each in a process of its own. Over three hours."""

import os
import subprocess
import sys
from pathlib import Path

DATA = Path(os.environ.get("SHARDWISE_DATA", Path(__file__).parents[2] / "shared" / "data"))
#: Each with the public data that it needs.
BENCHMARKS = {
    "speed": None,
    "microbatches": None,
    "startup": None,
    "elasticity": None,
    "hosts": None,
    "checkpoints": None,
    "storage": None,
    "update": None,
    "conversion": None,
    "loader": None,
    "streaming": DATA / "movietweetings" / "likes.parquet",
    "following": None,
    "many_ids": None,
    "estimates": None,
    "planning": DATA / "table-sizes",
    "scale": None,
    "quality": DATA,
    "retrieval": DATA / "amazon-beauty" / "sessions.parquet",
    "quantizing": DATA,
    "serving": DATA / "criteo" / "criteo_40k.parquet",
    "drift": DATA / "criteo" / "criteo_40k.parquet",
}

failed = []
for name in sys.argv[1:] or BENCHMARKS:
    if name not in BENCHMARKS:
        sys.exit(f"There is no benchmark {name}. They are: {', '.join(BENCHMARKS)}.")
    if (data := BENCHMARKS[name]) and not data.exists():
        print(f"Skipping {name}: {data} is absent. Set SHARDWISE_DATA to the folder of the public data.")
    elif subprocess.run([sys.executable, "-W", "ignore", "-m", f"benchmarks.{name}", *filter(None, [data])]).returncode:
        failed.append(name)
sys.exit(f"Failed: {', '.join(failed)}." if failed else 0)
