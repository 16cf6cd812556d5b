"""`shardwise serve`. `app.py` has the routes, `source.py` the model that they use, and `listen.py` the socket."""

from dataclasses import dataclass, fields

from orchestrator.errors import UserError

TOKEN_VARIABLE = "SHARDWISE_TOKEN"


@dataclass(frozen=True)
class Limits:
    """A request beyond one of these is refused at once."""

    max_body_bytes: int = 2**23
    max_rows: int = 10_000
    #: The requests that are being received, waiting or being scored.
    max_requests: int = 128

    def __post_init__(self) -> None:
        for field in fields(self):
            if type(value := getattr(self, field.name)) is not int or value < 1:
                raise UserError(f"{field.name} is a whole number from 1 up, and not {value!r:.60}.")
