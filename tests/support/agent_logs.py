"""Made-up logs in the shapes of Claude Code and Codex."""

import json
import time
from datetime import UTC, datetime
from itertools import count

from proxy.history.message import Role
from proxy.simulator import SimulatedUsage, coding_run

CLAUDE, GPT = "claude-sonnet-4-6", "gpt-5.4"


class Lines:
    """A log's records, and its clock, which starts some hours ago."""

    def __init__(self, session, project="/work/shop", hours_ago=5):
        self.session, self.project, self.records = session, project, []
        self.seconds = time.time() - 3600 * hours_ago

    def now(self):
        return datetime.fromtimestamp(self.seconds, UTC).isoformat(timespec="milliseconds")

    def save(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(record) + "\n" for record in self.records))
        return path


class ClaudeLog(Lines):
    """Each method returns the `uuid` of its last line, which is the next one's parent unless one is given."""

    last, agent = None, ""

    def line(self, kind, **fields):
        uuid = f"{self.session}{self.agent}-{len(self.records)}"
        frame = {"type": kind, "uuid": uuid, "parentUuid": self.last, "sessionId": self.session}
        frame |= {"isSidechain": bool(self.agent), "cwd": self.project, "timestamp": self.now()}
        self.records.append(frame | ({"agentId": self.agent} if self.agent else {}) | fields)
        self.last = uuid
        return uuid

    def user(self, content, **fields):
        return self.line("user", message={"role": "user", "content": content}, **fields)

    def result(self, call_id, text, **fields):
        block = {"type": "tool_result", "tool_use_id": call_id, "content": text}
        return self.user([block], toolUseResult={"stdout": text}, **fields)

    def reply(self, name, *blocks, model=CLAUDE, pause=5, stop_reason="end_turn", **usage):
        """A line for each block. Only the last has the true count of the output."""
        self.seconds += pause
        usage = {"input_tokens": 3, "output_tokens": 50} | usage
        for at, block in enumerate(blocks, 1):
            block = {"type": "text", "text": block} if isinstance(block, str) else block
            message = {"id": f"msg_{name:0>24}", "role": "assistant", "model": model, "content": [block]}
            last = {"usage": usage, "stop_reason": stop_reason}
            early = {"usage": usage | {"output_tokens": 1}, "stop_reason": None}
            self.line("assistant", message=message | (last if at == len(blocks) else early))
        return self.last

    def home_path(self, home):
        name = f"{self.session}/subagents/agent-{self.agent}" if self.agent else self.session
        return home / ".claude/projects/-work" / f"{name}.jsonl"


def tool_use(call_id, name="Bash", /, **arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


class CodexLog(Lines):
    def __init__(self, session, meta=(), model=GPT, **options):
        super().__init__(session, **options)
        self.total = dict.fromkeys(("input_tokens", "cached_input_tokens", "output_tokens"), 0)
        self.line("session_meta", id=session, cwd=self.project, **dict(meta))
        self.line("turn_context", **({"model": model} if model else {}))

    def line(self, kind, /, **payload):
        frame = {"timestamp": self.now(), "ordinal": len(self.records), "type": kind}
        self.records.append(frame | {"payload": payload})

    def say(self, role, text):
        self.line("response_item", type="message", role=role, content=[{"type": "input_text", "text": text}])

    def call(self, call_id, name="shell", arguments="{}"):
        self.line("response_item", type="function_call", call_id=call_id, name=name, arguments=arguments)

    def result(self, call_id, text):
        self.line("event_msg", type="item_completed", item={"aggregated_output": text})
        self.line("response_item", type="function_call_output", call_id=call_id, output=text)

    def usage(self, tokens, cached=0, output=50, *, pause=5, record=False):
        self.seconds += pause
        last = {"input_tokens": tokens, "cached_input_tokens": cached, "output_tokens": output}
        self.total = {name: self.total[name] + last[name] for name in last}
        if record:
            self.line("token_usage_record", thread_id=self.session, usage=last, thread_token_usage=self.total)
        info = {"last_token_usage": last, "total_token_usage": self.total}
        self.line("event_msg", type="token_count", info=info)

    def home_path(self, home, folder="sessions/2026/01/05"):
        return home / ".codex" / folder / f"rollout-2026-01-05T10-00-00-{self.session}.jsonl"


def _calls(messages, fixed_tokens, factor, cached):
    """Each message, with the size of the prompt before it and how much of that the cache held."""
    chars = before = 0
    for message in messages:
        tokens = fixed_tokens + round(factor * chars / 4)
        yield message, tokens, before * cached
        before = tokens if message.role is Role.ASSISTANT else before
        chars += len(message.text) + sum(len(call.arguments) + 20 for call in message.calls)
        chars += sum(len(result.text) + 20 for result in message.results)


def coding_messages(turns, seed=0, file_functions=24):
    return coding_run(turns, seed, file_functions=file_functions).messages[1:]


def claude_session(log, messages, *, fixed_tokens=15_000, factor=1.2, cached=True, pauses=(), billed=()):
    """Add a run to the log.

    Its usage is that of the `billed` requests, or else of a provider that also read a fixed system text.
    """
    numbers, pauses, billed = count(len(log.records)), iter(pauses), iter(billed)
    for message, tokens, read in _calls(messages, fixed_tokens, factor, cached):
        if message.role is Role.ASSISTANT:
            request = next(billed, None)
            usage = request.usage if request else SimulatedUsage(3, read, tokens - read, output_tokens=50)
            log.reply(
                f"{log.session}{log.agent}_{next(numbers)}",
                *[message.text] * bool(message.text or not message.calls),
                *(tool_use(call.id, call.name, **json.loads(call.arguments)) for call in message.calls),
                pause=next(pauses, 5),
                input_tokens=usage.uncached_tokens,
                cache_read_input_tokens=usage.cache_read_tokens,
                cache_creation_input_tokens=usage.cache_write_tokens,
                output_tokens=usage.output_tokens,
            )
        for result in message.results:
            log.result(result.call_id, result.text)
        if message.role is Role.USER:
            log.user(message.text)
    return log


def codex_session(log, messages, *, fixed_tokens=10_000, factor=1.0, cached=True):
    for message, tokens, read in _calls(messages, fixed_tokens, factor, cached):
        if message.text:
            log.say(message.role.value, message.text)
        for call in message.calls:
            log.call(call.id, call.name, call.arguments)
        if message.role is Role.ASSISTANT:
            log.usage(tokens, read, record=True)
        for result in message.results:
            log.result(result.call_id, result.text)
    return log
