"""A web service in front of a pool of workers. It needs FastAPI and uvicorn.

python docs/examples/serve.py --port 8000
curl -N 'localhost:8000/generate?prompt=hello&words=20'
curl localhost:8000/health
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
from collections.abc import AsyncIterator
from typing import Annotated

import uvicorn
from fastapi import FastAPI, Query, Request
from fastapi.responses import JSONResponse, StreamingResponse

import meshcore

WORKERS = 2
VOCABULARY = ["actors", "send", "messages", "to", "other", "busy", "actors", "in", "order"]


class Model(meshcore.Actor):
    """It stands where a real model would, and takes its time over each word."""

    def __init__(self) -> None:
        self.running = 0

    @meshcore.endpoint(concurrent=8)
    async def generate(self, prompt: str, words: int) -> AsyncIterator[str]:
        choose = random.Random(prompt).choice
        self.running += 1
        try:
            for _ in range(words):
                await asyncio.sleep(0.02)
                yield choose(VOCABULARY)
        finally:
            self.running -= 1

    @meshcore.endpoint(concurrent=True)
    async def status(self) -> dict[str, int]:
        return {"pid": os.getpid(), "running": self.running}


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with meshcore.open_pool(WORKERS) as pool:
        app.state.pool, app.state.models = pool, await pool.spawn(Model)
        yield


app = FastAPI(lifespan=lifespan)


@app.get("/generate")
async def generate(
    request: Request, prompt: str, words: Annotated[int, Query(ge=0, le=100_000)] = 10
) -> StreamingResponse:
    """A line of JSON for each word, and then one that says how it ended."""

    async def lines() -> AsyncIterator[str]:
        # When the client goes away this is cancelled, and leaving the block cancels the handler.
        try:
            models = request.app.state.models.options(retries=1)
            async with models.stream_one(Model.generate, prompt, words) as stream:
                async for word in stream:
                    yield json.dumps({"word": word}) + "\n"
        except meshcore.MeshError as error:  # too late for a status code
            yield json.dumps({"error": str(error)}) + "\n"
        else:
            yield json.dumps({"done": True}) + "\n"

    return StreamingResponse(lines(), media_type="application/x-ndjson")


@app.get("/health")
async def health(request: Request) -> JSONResponse:
    """503 while a worker does not answer, and for good once the pool is past its restarts."""
    state = request.app.state
    if failure := state.pool.failure:
        return JSONResponse({"error": failure.reason}, 503)
    try:
        async with asyncio.timeout(2):
            return JSONResponse({"workers": await state.models.call(Model.status)})
    except (TimeoutError, meshcore.MeshError) as error:
        return JSONResponse({"error": str(error) or "a worker did not answer within 2 s"}, 503)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serve a pool of workers on this machine only.")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one")
    uvicorn.run(app, host="127.0.0.1", port=parser.parse_args().port)
