"""Requests for the timing benchmarks, a stopwatch to send them with, and the verdict."""

import sys
import time
from collections.abc import Iterator, Mapping

import aiohttp
import orjson

from benchmarks.baselines import PATH
from proxy.simulator import coding_run, request_body

MODEL = "gpt-4.1"


def session() -> aiohttp.ClientSession:
    headers = {"content-type": "application/json", "authorization": "Bearer made-up-key"}
    return aiohttp.ClientSession(headers=headers, connector=aiohttp.TCPConnector(limit=0))


def small(number: int, *, stream: bool = False) -> bytes:
    """About 1 kB, and never the same twice."""
    words = f"Ticket {number}: " + "say why the nightly build is slower than it was. " * 18
    streamed = {"stream_options": {"include_usage": True}, "stream": True} if stream else {}
    return orjson.dumps({"model": MODEL, "messages": [{"role": "user", "content": words}], **streamed})


class Run:
    """A scripted agent's history of a given size, from which the bodies of its last calls are cut."""

    def __init__(self, size_bytes: int, calls: int, seed: int = 0) -> None:
        run = coding_run(size_bytes // 2000 + calls + 50, seed)
        body = request_body("chat", run.messages, run.tools, model=MODEL)
        self._items = [orjson.dumps(message) for message in body["messages"]]
        self._tail = b'],"tools":%s}' % orjson.dumps(body["tools"])
        self._ends, total = [], 0
        for at, message in enumerate(body["messages"]):
            if total >= size_bytes and message["role"] == "assistant":
                self._ends.append(at)
            total += len(self._items[at])
        assert len(self._ends) >= calls
        del self._ends[calls:]

    def body(self, call: int, salt: str = "") -> bytes:
        """A salt changes every message, and so makes it another conversation with nothing in common."""
        joined = b",".join(self._items[: self._ends[call]])
        if salt:
            joined = joined.replace(b'"content":"', b'"content":"%s ' % salt.encode())
        return b'{"model":"%s","messages":[%s%s' % (MODEL.encode(), joined, self._tail)

    def bodies(self, salt: str = "") -> Iterator[bytes]:
        return (self.body(call, salt) for call in range(len(self._ends)))


async def round_trip(
    http: aiohttp.ClientSession, origin: str, body: bytes, headers: Mapping[str, str] | None = None
) -> tuple[float, str]:
    """Milliseconds until the reply's last byte, and what Pleat says that it did."""
    started = time.perf_counter()
    async with http.post(origin + PATH, data=body, headers=headers) as response:
        reply = await response.read()
    elapsed_ms = 1000 * (time.perf_counter() - started)
    assert response.status == 200, f"{origin} answered {response.status}: {reply[:200]!r}"
    return elapsed_ms, response.headers.get("x-pleat-compaction", "")


def failed(checks: Mapping[str, object]) -> list[str]:
    """Each key says what is wrong if its value is false."""
    return [problem for problem, holds in checks.items() if not holds]


def conclude(problems: list[str]) -> None:
    print("\n".join(f"FAILED: {problem}" for problem in problems) or "passed")
    sys.exit(1 if problems else 0)
