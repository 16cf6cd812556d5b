"""The JSON bodies of the server's requests and answers."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

MAX_K = 1000
Row = dict[str, Any]


class Rows(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    rows: Annotated[
        list[Row],
        Field(description="Raw values by column. Each of the model's columns must be in some row, if only as null."),
    ]


class PredictRequest(Rows):
    context: Annotated[Row | None, Field(description="The values that all rows share.")] = None


class RecommendRequest(Rows):
    k: Annotated[int, Field(ge=1, le=MAX_K, description="The number of items for each row.")] = 10


class Predictions(BaseModel):
    predictions: Annotated[
        list[float | None] | list[list[float | None]],
        Field(description="A number for each row, or a list if the model has several labels or classes."),
    ]
    step: int


class Recommendations(BaseModel):
    items: list[list[str]]
    scores: list[list[float]]
    step: int


class Health(BaseModel):
    step: int
    stale_s: Annotated[
        float | None, Field(description="Only if the model may be out of date: the time since it was the newest.")
    ] = None
    error: Annotated[str | None, Field(description="Why no newer model could be loaded.")] = None


class Refusal(BaseModel):
    error: str


def problem_of(error: ValidationError) -> str:
    first = error.errors()[0]
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"]).removeprefix(".")
    return f'{place[:80] or "The body"}: {first["msg"]}. Send JSON such as {{"rows": [{{"column": "value"}}]}}.'
