"""An embedding server that batches concurrent requests, none of which waits for a compiler.

curl localhost:8000/embed -H 'content-type: application/json' -d '{"texts": ["Hello"]}'
curl localhost:8000/metrics
"""

import argparse
import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any

import torch
import uvicorn
from embed_sentences import Embedder
from fastapi import Body, FastAPI
from transformers import AutoModel, AutoTokenizer

import trtcompile

BATCHES, LENGTHS = [1, 4, 16], [32, 64, 256]

Vector = list[float]


class Batcher:
    """While one batch runs, the texts that arrive gather into the next."""

    def __init__(self, embed: Callable[[list[str]], list[Vector]]) -> None:
        self._embed = embed
        self._queue: asyncio.Queue[tuple[str, asyncio.Future[Vector]]] = asyncio.Queue()

    def submit(self, text: str) -> asyncio.Future[Vector]:
        self._queue.put_nowait((text, result := asyncio.get_running_loop().create_future()))
        return result

    async def serve(self) -> None:
        while True:
            batch = [await self._queue.get()]
            while len(batch) < BATCHES[-1] and not self._queue.empty():
                batch.append(self._queue.get_nowait())
            texts = [text for text, _ in batch]
            work = asyncio.get_running_loop().run_in_executor(None, self._embed, texts)
            await asyncio.wait([work])
            for row, (_, result) in enumerate(batch):
                if result.cancelled():
                    continue
                if error := work.exception():
                    result.set_exception(error)
                else:
                    result.set_result(work.result()[row])


def create_app(source: str) -> FastAPI:
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokens = trtcompile.Input(
        min_shape=(1, 2),
        opt_shape=(4, 32),
        max_shape=(BATCHES[-1], LENGTHS[-1]),
        dtype=torch.int64,
        buckets={0: BATCHES, 1: LENGTHS},
    )
    model = Embedder(AutoModel.from_pretrained(source, dtype=dtype)).to(device).eval()
    fast = trtcompile.compile(model, [tokens, tokens], refuse_new_shapes=True)
    fast.warmup()

    def embed(texts: list[str]) -> list[Vector]:
        batch = tokenizer(
            texts, padding=True, truncation=True, max_length=LENGTHS[-1], return_tensors="pt"
        ).to(device)
        return fast(batch.input_ids, batch.attention_mask).tolist()

    batcher = Batcher(embed)

    @contextlib.asynccontextmanager
    async def batching(_: FastAPI) -> AsyncIterator[None]:
        task = asyncio.create_task(batcher.serve())
        yield
        task.cancel()

    app = FastAPI(lifespan=batching)

    @app.post("/embed")
    async def embed_texts(texts: Annotated[list[str], Body(embed=True)]) -> dict[str, Any]:
        return {"embeddings": await asyncio.gather(*map(batcher.submit, texts))}

    app.get("/metrics")(fast.serving_stats)
    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a hub name or a folder"
    )
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    uvicorn.run(create_app(arguments.model), port=arguments.port)
