"""Describe what an installed Pleat offers of all that docs/reference.md promises, by using it.

At a release, record it with that release's own interpreter:

    python -m tests.released.surface > tests/released/VERSION.json

A surface maps each place, such as a command or an object in an answer, to the facts that hold there.
Facts are worded so that a compatible change only ever adds some.
"""

import asyncio
import csv
import inspect
import io
import json
import os
import pkgutil
import tempfile
import time
import typing
from collections import defaultdict
from pathlib import Path

import aiohttp
import click
import structlog
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from proxy.cli import main
from proxy.errors import UserError
from proxy.server import serving
from proxy.settings import Budget, ModelSettings, NamedUpstream, Settings, load_settings
from proxy.simulator import APIS, Client, Simulator, coding_run
from tests.support.agent_logs import ClaudeLog, claude_session, coding_messages
from tests.support.histories import agent_run, growing

PYTHON_NAMES = (
    "proxy.cli:main",
    "proxy.errors:UserError",
    "proxy.server:serving",
    "proxy.settings:Settings",
    "proxy.settings:load_settings",
)
GROUPINGS = (
    "model",
    "tag",
    "caller",
    "day",
    "conversation",
    "turn",
    "project",
    "week",
    "month",
    "end_user",
    "billed_model",
    "day,model,project",
)
JSON_TYPES = {bool: "bool", int: "number", float: "number", str: "text", list: "list", dict: "object"}
# What these hold is the client's own, or is named by the data.
OPAQUE_FIELDS = ("fields", "item", "set", "detail", "call_scores", "headers")
KEY = "made-up-key"
RUN = "long-run"
TURNS = 14


class Surface(defaultdict):
    def __init__(self):
        super().__init__(set)

    def add_fields(self, place, value):
        """Each field of a JSON value as `name:type`, or as `name` where it was null."""
        if isinstance(value, list):
            for item in value:
                self.add_fields(place, item)
        elif isinstance(value, dict):
            for name, inner in value.items():
                self[place].add(name if inner is None else f"{name}:{JSON_TYPES[type(inner)]}")
                if name not in OPAQUE_FIELDS:
                    self.add_fields(f"{place} .{name}", inner)

    def lacks(self, recorded):
        """The recorded facts that do not hold here. A field that was null may have any type."""
        lacking = {}
        for entry in recorded:
            for place in entry["places"]:
                offered = self[place] | {fact.partition(":")[0] for fact in self[place]}
                if gone := sorted(set(entry["facts"]) - offered):
                    lacking[place] = gone
        return lacking

    def as_json(self):
        """A line for each set of facts, with the places that share it."""
        places = defaultdict(list)
        for place, facts in sorted(self.items()):
            places[tuple(sorted(facts))].append(place)
        lines = [json.dumps({"places": found, "facts": facts}) for facts, found in places.items() if facts]
        return "[\n" + ",\n".join(lines) + "\n]"


def add_commands(surface):
    context = click.Context(main)
    commands = {f"pleat {name}": main.get_command(context, name) for name in main.list_commands(context)}
    for place, command in {"pleat": main, **commands}.items():
        facts = surface[place]
        options = [param for param in command.params if isinstance(param, click.Option)]
        facts.add(f"required options {[option.opts for option in options if option.required]}")
        for option in options:
            for flag in option.opts:
                facts.add(flag if option.is_flag else f"{flag} VALUE")
                facts.update(f"{flag} {choice}" for choice in getattr(option.type, "choices", ()))
                if option.multiple:
                    facts.add(f"{flag} repeats")
                has_default = isinstance(option.default, str | int) and option.default != ""
                if has_default and not option.is_flag and flag != "--manager":  # which follows the system
                    facts.add(f"{flag} defaults to {option.default!r}")
        for number, argument in enumerate((param for param in command.params if param not in options), 1):
            facts.add(f"argument {number}")
            if not argument.required:
                facts.add(f"argument {number} is optional")
            if argument.nargs == -1:
                facts.add(f"argument {number} repeats")


def add_settings(surface):
    tables = {"": Settings, " [models]": ModelSettings, " [upstreams]": NamedUpstream, " [budgets]": Budget}
    data_home = os.environ["XDG_DATA_HOME"]
    for suffix, table in tables.items():
        facts = surface[f"settings{suffix}"]
        facts.add(f"required {[name for name, field in table.model_fields.items() if field.is_required()]}")
        for name, field in table.model_fields.items():
            if not field.is_required():
                default = str(field.get_default(call_default_factory=True))
                facts.add(f"{name} = {default.replace(data_home, '$XDG_DATA_HOME')}")
            if typing.get_origin(field.annotation) is typing.Literal:
                facts.update(f"{name} takes {choice}" for choice in typing.get_args(field.annotation))
    variables = {f"PLEAT_{name.upper()}": name for name in Settings.model_fields}
    surface["variables"] = {variable for variable, name in variables.items() if _is_read(variable, name)}


def _is_read(variable, name):
    try:
        return name in load_settings(environ={variable: "1"}).model_fields_set
    except UserError as fault:
        return "no such setting" not in str(fault)


def add_python(surface):
    for name in PYTHON_NAMES:
        found, facts = pkgutil.resolve_name(name), surface[f"python {name}"]
        facts.add("exception" if inspect.isclass(found) and issubclass(found, Exception) else "callable")
        if inspect.isfunction(found):
            parameters = inspect.signature(found).parameters.values()
            facts.add(f"required {[p.name for p in parameters if p.default is p.empty]}")
            for position, parameter in enumerate(parameters, 1):
                if parameter.kind is not parameter.KEYWORD_ONLY:
                    facts.add(f"argument {position} is {parameter.name}")
                if parameter.kind is not parameter.POSITIONAL_ONLY:
                    facts.add(f"keyword {parameter.name}")
                if parameter.default is not parameter.empty:
                    facts.add(
                        f"{parameter.name} = {getattr(parameter.default, '__name__', parameter.default)}"
                    )


async def play(surface, provider, origin):
    """An agent's run that is long enough to be compacted. Returns the id of its last call."""
    run = coding_run(TURNS, file_functions=8)
    provider.script = run.script
    headers = {"x-pleat-conversation": RUN, "x-pleat-tag": "release", "x-initiator": "user"}
    headers |= {"x-pleat-end-user": "customer", "x-pleat-project": "shop"}
    async with Client(f"{origin}/v1", key=KEY) as client:
        for history in run.histories():
            answer = await client.send(history, run.tools, headers=headers)
            surface["reply headers"].update(
                n.lower() for n in answer.headers if n.lower().startswith("x-pleat-")
            )
            surface["x-pleat-compaction"].add(answer.headers["x-pleat-compaction"].split()[0].strip(":;,"))
    return answer.headers["x-pleat-call-id"]


async def add_routes(surface, http, origin):
    run = coding_run(1)
    for api in APIS:
        for prefix in ("/v1", "", "/t/tagged/v1", "/u/named/v1"):
            async with Client(origin + prefix, api=api, key=KEY) as client:
                answer = await client.send(next(iter(run.histories())), run.tools)
            surface["routes"].add(f"{api} below {prefix or '/'} {answer.status}")
    for api, cloud in (("gemini", ""), ("gemini", "vertex"), ("messages", "bedrock"), ("messages", "vertex")):
        async with Client(f"{origin}/v1", api=api, cloud=cloud, key=KEY) as client:
            answer = await client.send(next(iter(run.histories())), run.tools)
        surface["routes"].add(f"{api} {f'on {cloud}' if cloud else 'below /'} {answer.status}")
    hello = [{"role": "user", "content": "Hello"}]
    bodies = {
        "/v1/messages/count_tokens": {"model": "claude-sonnet-4-6", "messages": hello},
        "/v1/responses/input_tokens": {"model": "gpt-4o", "input": hello},
        "/v1/chat/completions": {"model": "gpt-4o", "messages": []},  # refused, for the metrics of errors
    }
    for path, body in bodies.items():
        async with http.post(path, json=body, headers={"anthropic-version": "2023-06-01"}) as reply:
            surface["routes"].add(f"POST {path} {reply.status}")
    for path in ("/pleat", "/pleat/", "/healthz", "/readyz", "/metrics"):
        async with http.get(path, allow_redirects=False) as reply:
            surface["routes"].add(f"GET {path} {reply.status}")


async def add_api(surface, http, call_id):
    async def get(route, **parameters):
        async with http.get(f"/pleat/api/{route}", params=parameters) as reply:
            return reply.status, await reply.json()

    for score in ({"conversation": RUN, "success": True}, {"call_id": call_id}):
        async with http.post("/pleat/api/scores", json=score | {"score": 0.5}) as reply:
            surface.add_fields("api scores", await reply.json())
    for route in ("stop", "resume", "forget"):
        async with http.post(f"/pleat/api/{route}", json={"tag": "other"}) as reply:
            surface["routes"].add(f"POST /pleat/api/{route} {reply.status}")
            surface.add_fields(f"api {route}", await reply.json())
    checkpoint_id = (await get("conversation", name=RUN))[1]["checkpoints"][0]["id"]
    requests = {route: {} for route in ("overview", "conversations", "calls", "events", "budgets")}
    requests |= {route: {} for route in ("avoidable", "errors", "holdout", "labels", "quotas", "stops")}
    requests |= {"conversation": {"name": RUN}, "checkpoint": {"id": checkpoint_id}}
    for route, parameters in requests.items():
        status, answer = await get(route, **parameters)
        surface["routes"].add(f"GET /pleat/api/{route} {status}")
        surface.add_fields(f"api {route}", answer)
    for by in GROUPINGS:
        surface.add_fields(f"api report?by={by}", (await get("report", by=by))[1])
    for event in (await get("events", conversation=RUN))[1]["items"]:
        surface.add_fields(f"event {event['kind']}", event["detail"])
    # A parameter is shown to be read by what a senseless value does to the answer.
    for route in (*requests, "report"):
        usual = requests.get(route, {})
        before = (await get(route, **usual))[1]
        for name in (
            "since",
            "until",
            "limit",
            "offset",
            "by",
            "order",
            "name",
            "id",
            "task",
            "conversation",
            *("q", "tag", "model", "caller", "project", "end_user"),
        ):
            status, answer = await get(route, **usual | {name: "senseless"})
            if status != 200:
                surface[f"api {route} parameters"].add(f"{name} {status}")
                surface.add_fields("api errors", answer)
            elif before.get("items") and not answer["items"]:
                surface[f"api {route} parameters"].add(f"{name} filters")


async def add_alarms(surface, http):
    """The events for a loop, a changed credential and a rate of spend."""
    history = agent_run(0)
    for turn in range(8):
        call = {"id": f"c{turn}", "type": "function", "function": {"name": "bash", "arguments": "{}"}}
        history += [
            {"role": "assistant", "content": f"Try {turn}.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": "1 failed"},
        ]
    for at, messages in enumerate(growing(history)):
        body, headers = {"model": "gpt-4o", "messages": messages}, {"authorization": f"Bearer key-{at > 6}"}
        async with http.post("/v1/chat/completions", json=body, headers=headers, raise_for_status=True):
            pass
    kinds = {"loop", "caller_changed", "spend_rate"}
    events = await until(http, "/pleat/api/events", lambda got: kinds <= {e["kind"] for e in got["items"]})
    for event in events["items"]:
        surface.add_fields(f"event {event['kind']}", event["detail"])


async def add_monitoring(surface, http):
    async with http.get("/healthz") as reply:
        surface.add_fields("/healthz", await reply.json())
    async with http.get("/metrics") as reply:
        for family in text_string_to_metric_families(await reply.text()):
            if not family.name.endswith("_created"):
                labels = {f"label {name}" for sample in family.samples for name in sample.labels}
                surface[f"metric {family.name}"] = {family.type, *labels}


def add_outputs(surface, folder, upstream):
    """What the commands print and write, and their exit statuses."""

    def pleat(name, *words):
        arguments = [name, "--data-dir", str(folder / "data"), *words]
        return CliRunner().invoke(main, arguments, env={"OPENAI_API_KEY": KEY}, catch_exceptions=False)

    transcript = folder / "data" / "transcripts" / f"{RUN}.jsonl"
    (folder / "budget.toml").write_text("budgets.all.usd = 1")
    commands = {
        "report": [word for by in GROUPINGS for word in ("--by", by)],
        "show": [RUN],
        "errors": [],
        "status": ["--config", str(folder / "budget.toml")],
        "check": ["--upstream", upstream, "gpt-4o"],
        "analyze": ["--upstream", upstream, "--out", str(folder / "out"), "--all-runs", RUN],
        "replay": ["--threshold", "3000", "--summarizer", "none", str(transcript)],
    }
    for name, words in commands.items():
        result = pleat(name, "--json", *words)
        surface["exit statuses"].add(f"{name} {result.exit_code}")
        surface.add_fields(f"{name} --json", json.loads(result.stdout))
    log = claude_session(ClaudeLog("session"), coding_messages(TURNS, file_functions=8), fixed_tokens=500)
    saved = log.save(folder / "logs" / "session.jsonl")
    saved.write_text(f"{saved.read_text()}damaged\n{{}}\n")
    replayed = pleat("replay", "--json", "--threshold", "4000", str(saved))
    surface.add_fields("replay of an agent's log --json", json.loads(replayed.stdout))
    surface.add_fields(
        "analyze --json", json.loads(pleat("analyze", "--json", "--no-model", RUN, "unknown").stdout)
    )
    for path in (folder / "out").rglob("*.*"):
        surface["analyze --out"].add(path.name)
        if path.suffix == ".json":
            surface.add_fields(f"analyze --out {path.name}", json.loads(path.read_text()))
    surface["export csv"] = set(next(csv.reader(io.StringIO(pleat("export").stdout))))
    surface["report csv"] = set(next(csv.reader(io.StringIO(pleat("report", "--csv").stdout))))
    for line in pleat("export", "--format", "jsonl").stdout.splitlines():
        surface.add_fields("export jsonl", row := json.loads(line))
        if row["conversation"] == RUN and row["purpose"] == "client":
            surface["labels from headers"].update(
                f"{name} {row[name]}" for name in ("tag", "end_user", "project")
            )
    surface.add_fields("show CALL_ID --json", json.loads(pleat("show", "--json", row["id"]).stdout))
    for line in map(json.loads, transcript.read_text().splitlines()):
        line.pop("items", None)  # the provider's own
        surface.add_fields(f"transcript {line['type']}", line)
    surface.add_fields("transcript metadata", json.loads(transcript.with_suffix(".json").read_text()))
    others = (
        ["handoff", RUN],
        ["prices"],
        ["stop", RUN],
        ["resume", RUN],
        ["show", "unknown"],
        ["report", "--unknown"],
    )
    for words in (*others, ["forget", "--yes", RUN]):
        surface["exit statuses"].add(f"{' '.join(words)} {pleat(*words).exit_code}")


async def until(http, path, holds):
    deadline = time.monotonic() + 30
    while True:
        async with http.get(path) as reply:
            if holds(answer := await reply.json()):
                return answer
        assert time.monotonic() < deadline, f"{path} never gave what was awaited"
        await asyncio.sleep(0.02)


async def describe(folder):
    """The surface of the Pleat that is imported. It calls only a simulated provider."""
    surface = Surface()
    add_commands(surface)
    add_settings(surface)
    add_python(surface)
    async with Simulator() as provider:
        settings = Settings(
            port=0,
            admin_token=KEY,
            data_dir=folder / "data",
            upstream=provider.url,
            upstreams={"named": {"url": provider.url}},
            budgets={"tiny": {"usd": "0.02", "per": "conversation", "action": "log"}},
            spend_rate_usd="0.01",
            context_window=8000,
            context_warning_at=0.3,
            threshold=3000,
            summarizer="none",  # so that nothing depends on timing
            transcripts=True,
            holdout_share=1e-6,  # so that the fields are there, and the run is compacted all the same
            download_vocabulary=False,
            discover_window=False,
        )
        async with (
            serving(settings) as origin,
            aiohttp.ClientSession(origin, headers={"authorization": f"Bearer {KEY}"}) as http,
        ):
            await until(http, "/healthz", lambda health: health["loaded"])
            call_id = await play(surface, provider, origin)
            await add_routes(surface, http, origin)
            await until(http, "/pleat/api/overview", lambda found: found["totals"]["errors"])
            await add_api(surface, http, call_id)
            await add_alarms(surface, http)
            await add_monitoring(surface, http)
        await asyncio.to_thread(add_outputs, surface, folder, provider.url)
    return surface


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.clear()  # none of the user's settings or keys
        os.environ.update(HOME=scratch, XDG_DATA_HOME=scratch)
        structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
        print(asyncio.run(describe(Path(scratch))).as_json())
