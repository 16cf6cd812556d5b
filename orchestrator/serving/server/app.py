"""The server's routes. One thread scores the requests in turn, while the event loop receives and refuses others."""

import asyncio
import hmac
import time
import traceback
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import prometheus_client
from fastapi import FastAPI, Request, Response
from pydantic import ValidationError
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from orchestrator.errors import StorageError, UserError, warn
from orchestrator.serving import model
from orchestrator.serving.scorer import Scorer
from orchestrator.serving.server import Limits, messages
from orchestrator.serving.server.source import Source

#: A body must arrive within this time, since it takes one of the places for requests meanwhile.
_RECEIVE_S = 10.0
#: A context counts once for each row. Together they may be this many times as large as a body.
_CONTEXT_FACTOR = 4
#: `/health` mentions the model's age from this on, or sooner if loading has failed.
_STALE_AFTER_S = 5.0
_LATENCY_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_REFUSALS: dict[int | str, dict[str, Any]] = {
    status: {"model": messages.Refusal, "description": description}
    for status, description in {
        400: "The input is wrong.",
        401: "The token is missing or wrong.",
        408: "The body has not arrived in time.",
        413: "The body is too large, or has too many rows.",
        503: "Too many requests are waiting.",
    }.items()
}

Body = TypeVar("Body", bound=messages.Rows)


def build_app(source: Source, limits: Limits, token: str | None, threads: int) -> FastAPI:
    service = _Service(source, limits, token)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with source.running(), service.scoring_thread:
            yield

    app = FastAPI(title="Shardwise", summary="Scores rows with one step of a trained model.", lifespan=lifespan)

    def scoring_route(path: str, body: type[messages.Rows], answer: type) -> Callable[..., Any]:
        content = {"application/json": {"schema": body.model_json_schema()}}
        described = {"requestBody": {"required": True, "content": content}}
        return app.post(path, response_model=answer, responses=_REFUSALS, openapi_extra=described)

    @scoring_route("/predict", messages.PredictRequest, messages.Predictions)
    async def predict(request: Request) -> Response:
        """Score each row."""

        def score(scorer: Scorer, body: messages.PredictRequest) -> dict[str, Any]:
            return {"predictions": model.predict(scorer, body.rows, body.context, threads).tolist()}

        return await service.answer("predict", request, messages.PredictRequest, score)

    @scoring_route("/recommend", messages.RecommendRequest, messages.Recommendations)
    async def recommend(request: Request) -> Response:
        """Find the best items for each row, with a retrieval or next-item model."""

        def score(scorer: Scorer, body: messages.RecommendRequest) -> dict[str, Any]:
            return model.recommend(scorer, body.rows, body.k, threads)._asdict()

        return await service.answer("recommend", request, messages.RecommendRequest, score)

    @app.get("/health", response_model_exclude_none=True)
    async def health() -> messages.Health:
        """Say which step answers. This needs no token."""
        try:
            source.check()
        except StorageError as error:
            raise HTTPException(503, str(error)) from None
        is_stale = source.error or source.stale_s > _STALE_AFTER_S
        return messages.Health(
            step=source.step, stale_s=round(source.stale_s, 1) if is_stale else None, error=source.error
        )

    @app.get("/metrics", response_class=Response)
    async def metrics(request: Request) -> Response:
        """Give counts, latencies and the model's age in Prometheus' text format."""
        service.check_token(request)
        text = prometheus_client.generate_latest(service.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def refuse(_: Request, error: HTTPException) -> Response:
        return _as_response({"error": error.detail}, error.status_code, error.headers)

    return app


class _Service:
    def __init__(self, source: Source, limits: Limits, token: str | None) -> None:
        self._source = source
        self._limits = limits
        self._most_bytes_with_context = _CONTEXT_FACTOR * limits.max_body_bytes
        self._token = token
        #: Only the event loop changes this.
        self._open_requests = 0
        self.scoring_thread = ThreadPoolExecutor(1, "scoring")
        self.registry = prometheus_client.CollectorRegistry()
        common: dict[str, Any] = {"namespace": "shardwise_serve", "registry": self.registry}
        self._answers = prometheus_client.Counter("requests", "Requests answered.", ["route", "status"], **common)
        self._latency = prometheus_client.Histogram(
            "request_seconds",
            "The time to score a request, with waiting.",
            ["route"],
            buckets=_LATENCY_BUCKETS_S,
            **common,
        )
        for name, meaning, value in (
            ("step", "The step of the model that answers.", lambda: source.step),
            ("stale_seconds", "The time since that model was last known to be the newest.", lambda: source.stale_s),
            ("open_requests", "Requests that are being received, waiting or scored.", lambda: self._open_requests),
        ):
            prometheus_client.Gauge(name, meaning, **common).set_function(value)

    def check_token(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if self._token and not (
            scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), self._token.encode())
        ):
            problem = "The token is missing or wrong. Send the header Authorization: Bearer TOKEN."
            raise HTTPException(401, problem, {"WWW-Authenticate": "Bearer"})

    async def answer(
        self, route: str, request: Request, kind: type[Body], score: Callable[[Scorer, Body], dict[str, Any]]
    ) -> Response:
        began_at = time.perf_counter()
        self._open_requests += 1
        try:
            self.check_token(request)
            if self._open_requests > self._limits.max_requests:
                problem = f"The server has {self._limits.max_requests:,} requests already. Try again."
                raise HTTPException(503, problem, {"Retry-After": "1"})
            content = await self._receive(request)
            # A request waits as bytes, which are far smaller. It is parsed now too if it may be beyond a limit.
            most_rows = content.count(b"{")
            if most_rows > self._limits.max_rows or most_rows * len(content) > self._most_bytes_with_context:
                self._parsed(content, kind)
            loop = asyncio.get_running_loop()
            response = await loop.run_in_executor(self.scoring_thread, self._scored, content, kind, score)
        except HTTPException as refusal:
            self._answers.labels(route, refusal.status_code).inc()
            raise
        finally:
            self._open_requests -= 1
        self._answers.labels(route, 200).inc()
        self._latency.labels(route).observe(time.perf_counter() - began_at)
        return response

    async def _receive(self, request: Request) -> bytearray:
        most_bytes = self._limits.max_body_bytes
        too_large = HTTPException(413, f"The body has over {most_bytes:,} bytes. Send fewer rows at once.")
        if int(request.headers.get("content-length", 0)) > most_bytes:
            raise too_large
        content = bytearray()
        try:
            async with asyncio.timeout(_RECEIVE_S):
                async for chunk in request.stream():
                    content += chunk
                    if len(content) > most_bytes:
                        raise too_large
        except (TimeoutError, ClientDisconnect):
            raise HTTPException(408, f"The body has not arrived within {_RECEIVE_S:g} s. Send it again.") from None
        return content

    def _parsed(self, content: bytearray, kind: type[Body]) -> Body:
        try:
            body = kind.model_validate_json(content)
        except ValidationError as error:
            raise HTTPException(400, messages.problem_of(error)) from None
        if len(body.rows) > self._limits.max_rows:
            raise HTTPException(413, f"There are over {self._limits.max_rows:,} rows. Send fewer at once.")
        most_bytes = self._most_bytes_with_context
        if (context := getattr(body, "context", None)) and len(to_json(context)) * len(body.rows) > most_bytes:
            problem = f"With the context in each, the rows would have over {most_bytes:,} bytes. Send fewer at once."
            raise HTTPException(413, problem)
        return body

    def _scored(
        self, content: bytearray, kind: type[Body], score: Callable[[Scorer, Body], dict[str, Any]]
    ) -> Response:
        body = self._parsed(content, kind)
        try:
            with self._source.scorer() as scorer:
                return _as_response(score(scorer, body) | {"step": scorer.reader.step})
        except UserError as error:
            raise HTTPException(400, str(error)) from None
        except StorageError as error:
            raise HTTPException(503, str(error)) from None
        except Exception:
            warn(traceback.format_exc())
            raise HTTPException(500, "The model has failed on these rows. The server's log has the error.") from None


def _as_response(content: dict[str, Any], status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), status, headers, "application/json")
