"""Jobs that use every kind of input, and a server with a client."""

import http.client
import json
import socket
import threading
from contextlib import closing, contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import uvicorn

import shardwise
from tests.support.runs import Case, clicks, wait_until


def varied_clicks(rows, seed=0):
    table = clicks(rows, seed)
    random = np.random.default_rng(seed)
    table = table.append_column(
        "pair", pa.array(random.normal(5, 2, (rows, 2)).tolist(), mask=random.random(rows) < 0.1)
    )
    return table.append_column("kind", pa.array(random.integers(3, size=rows)))


def varied_case(folder, model="din", **sections):
    """Hashed, exact and index ids, weights, means, position weights, fp16, and each transform of dense values."""
    case = Case(folder)
    pq.write_table(varied_clicks(641), case.folder / "clicks.parquet")
    history = {"name": "history", "weights": "history_weights", "max_length": 4}
    case.document["tables"] = {
        "user": {"ids": "exact", "rows": 200},
        "it.em@": {"rows": 50, "ids": "index", "dim": 6, "column_blocks": 2, "columns": ["item", history]},
        "tags": {"rows": 3000, "pooling": "mean", "precision": "fp16"},
        "flag": {"rows": 7},
    }
    history |= {"pooling": "none"} if model == "din" or ":" in model else {"position_weights": True}
    transforms = {"row": {"buckets": 3}, "pair": "standardize", "item_weight": "none"}
    case.update(data={"dense": ["x", "row", "pair", "item_weight"], "transforms": transforms}, model={"use": model})
    return case.update(data={"text": {"missing": ["-999", "NA"]}}).update(**sections)


def exported(case, name, **options):
    """Returns the folder, with what `export` has returned in `case.exported`."""
    case.exported = shardwise.export(case.run_dir, case.folder / name, **options)
    return case.folder / name


class Client:
    def __init__(self, port, headers=None):
        self.port = port
        self.headers = headers or {}

    def request(self, path, body=None, **options):
        """Returns the status and the content. A body is posted, as JSON if it is a dict."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            body = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, body, self.headers, **options)
            response = connection.getresponse()
            content = response.read()
        return response.status, json.loads(content) if "json" in response.headers["content-type"] else content.decode()

    def ok(self, path, body=None):
        status, content = self.request(path, body)
        assert status == 200, content
        return content


@contextmanager
def served(location, **options):
    """Runs the app on uvicorn in a thread, and yields a client."""
    server = uvicorn.Server(uvicorn.Config(shardwise.serving_app(location, **options), log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        thread = threading.Thread(target=server.run, args=([listening],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield Client(listening.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join(30)
