"""The HTTP endpoints of one model."""

import asyncio
import time

from aiohttp import web
from aiohttp.http import HttpProcessingError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

import trtconv
from trtconv.errors import Error
from trtconv.runtime.cpu import CpuModel
from trtconv.runtime.loading import Runnable
from trtconv.serving import protocol
from trtconv.serving.metrics import Metrics
from trtconv.serving.scheduler import BROKEN, Failure, Scheduler
from trtconv.serving.settings import Settings

CLIENT_FAULTS = (HttpProcessingError, web.RequestPayloadError, ConnectionError)
_DRAINING = Failure(503, "the server is shutting down.")


class Endpoints:
    def __init__(self, model: Runnable, name: str, settings: Settings) -> None:
        self._model, self._name, self._settings = model, name, settings
        self._metadata = {
            "name": name,
            "versions": ["1"],
            "platform": "onnxruntime_onnx" if isinstance(model, CpuModel) else "tensorrt_plan",
            "inputs": protocol.describe(model.inputs),
            "outputs": protocol.describe(model.outputs),
        }
        self.draining = False
        self.held = 0  # Counted from before a body is read, so that the bound on the queue is a bound on memory.
        self._metrics = Metrics(name, lambda: self.held)
        self.scheduler = Scheduler(model, settings.max_batch, settings.workers, self._metrics.batches.observe)

    def application(self) -> web.Application:
        application = web.Application()
        router = application.router
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            router.add_post(f"{model}/infer", self._infer)
            router.add_get(f"{model}/ready", self._ready)
            router.add_get(model, self._model_metadata)
        router.add_get("/v2", self._server_metadata)
        router.add_get("/v2/health/live", self._live)
        router.add_get("/v2/health/ready", self._ready)
        router.add_get("/metrics", self._scrape)
        router.add_route("*", "/{rest:.*}", self._unknown)
        return application

    async def _infer(self, request: web.Request) -> web.Response:
        start = time.perf_counter()
        reply: web.Response | Failure | None = self._wrong_model(request) or self._unavailable()
        if reply is None and self.held >= self._settings.max_queue:
            reply = Failure(503, f"the queue is full, with {self.held} requests. Try again later.")
        if reply is None:
            self.held += 1
            try:
                reply = await self._answer(request)
            except Error as error:
                reply = Failure(400, str(error))
            finally:
                self.held -= 1
        if isinstance(reply, Failure):
            reply = _refusal(reply)
        else:
            self._metrics.seconds.observe(time.perf_counter() - start)
        self._metrics.requests(reply.status).inc()
        if self.draining or request.content.exception():
            reply.force_close()
        return reply

    async def _answer(self, request: web.Request) -> web.Response | Failure:
        reading = self._read(request)
        try:
            # A timer costs as much as a small request's decoding, so a body that is here already gets none.
            body = await (
                reading if request.content.is_eof() else asyncio.wait_for(reading, self._settings.upload_seconds)
            )
        except asyncio.TimeoutError:
            return Failure(408, f"the request's body did not arrive in {self._settings.upload_seconds:g} seconds.")
        except CLIENT_FAULTS:
            return Failure(400, "the request's body is cut short, or is not in the encoding that its headers name.")
        if body is None:
            return Failure(413, f"the request is larger than --max-request-bytes, {self._settings.max_request_bytes}.")
        asked = protocol.decode(
            body, request.headers.get(protocol.HEADER_LENGTH), self._model.inputs, self._model.outputs
        )
        del body
        outcome = await self.scheduler.submit(asked.inputs)
        if isinstance(outcome, Failure):
            return outcome
        reply, header_length = protocol.encode(self._name, asked, outcome)
        if header_length is None:
            return web.Response(body=reply, content_type="application/json")
        return web.Response(body=reply, headers={protocol.HEADER_LENGTH: str(header_length)})

    async def _read(self, request: web.Request) -> bytes | None:
        """None if the body is too large, as it is sent or once it is decompressed."""
        room, chunks = self._settings.max_request_bytes, []
        if (request.content_length or 0) > room:
            return None
        while chunk := await request.content.readany():
            room -= len(chunk)
            if room < 0:
                return None
            chunks.append(chunk)
        return b"".join(chunks)

    def _wrong_model(self, request: web.Request) -> Failure | None:
        name, version = request.match_info.get("name", self._name), request.match_info.get("version", "1")
        if name == self._name and version == "1":
            return None
        return Failure(
            404, f"there is no model '{name}' of version {version}. This server has '{self._name}', version 1."
        )

    def _unavailable(self) -> Failure | None:
        return _DRAINING if self.draining else None if self.scheduler.healthy else BROKEN

    async def _live(self, _: web.Request) -> web.Response:
        return web.json_response({"live": True}) if self.scheduler.healthy else _refusal(BROKEN)

    async def _ready(self, request: web.Request) -> web.Response:
        failure = self._wrong_model(request) or self._unavailable()
        return _refusal(failure) if failure else web.json_response({"name": self._name, "ready": True})

    async def _server_metadata(self, _: web.Request) -> web.Response:
        return web.json_response(
            {"name": "trtconv", "version": trtconv.__version__, "extensions": ["binary_tensor_data"]}
        )

    async def _model_metadata(self, request: web.Request) -> web.Response:
        failure = self._wrong_model(request)
        return _refusal(failure) if failure else web.json_response(self._metadata)

    async def _scrape(self, _: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self._metrics.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _unknown(self, request: web.Request) -> web.Response:
        hint = f"Inference is POST /v2/models/{self._name}/infer."
        return _refusal(Failure(404, f"there is no endpoint {request.method} {request.path}. {hint}"))


def _refusal(failure: Failure) -> web.Response:
    return web.json_response({"error": failure.message}, status=failure.status)
