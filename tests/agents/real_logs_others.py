"""`pleat replay` on the logs that opencode, pi, Gemini CLI, Qwen Code and Cline really write.

The file's name keeps it out of the default suite. To run it:

    tests/agents/install-node-agents .agents
    NODE_AGENTS=.agents pytest -s tests/agents/real_logs_others.py
"""

import re

import pytest

from proxy.replay.finding import find_logs
from proxy.replay.logs.reader import Wanted
from tests.agents.logged_runs import Cline, GeminiCli, Model, Opencode, Pi, QwenCode
from tests.agents.real_node_agents import installs  # noqa: F401 (a fixture)
from tests.support.real_logs import replayed, run_twice

ROOM_TOKENS = 20_000
"""How far the threshold is above the agent's first request."""


def batches_in(text):
    return re.findall(r"record 9 of batch (\d+) was", text)


def check_histories(program, paid):
    """Each call's history has the output that its request had, and no other."""
    sent = {(received.tokens, received.usage.output_tokens): received for received in paid}
    found, originals = find_logs((), [program.name], 0, program.home, program.variables()), {}
    for file in sorted(found.files, key=lambda file: file.changed_seconds):
        for call in file.reader.read(file.path, Wanted()):
            originals.setdefault(call.id, call)
    calls = [call for call in originals.values() if not call.aside]
    assert len(calls) > program.steps
    for call in calls:
        prompt = call.history.messages()[:-1]
        text = "".join(m.text + "".join(result.text for result in m.results) for m in prompt)
        assert batches_in(text) == batches_in(
            sent[call.usage.input_tokens, call.usage.output_tokens].prompt.text
        )
        assert call.project == str(program.project)


@pytest.mark.parametrize("kind", [Opencode, Pi, GeminiCli, QwenCode, Cline])
async def test_the_saving_and_the_books(kind, installs, tmp_path):  # noqa: F811
    models = []

    async def work(home, provider, url):
        program = kind(installs, home, url)
        program.write("rates.py", "RATE = 1\n")
        models.append(model := Model(program))
        provider.script = model
        model.add_steps(2)
        if program.delegation:
            model.delegate()
        model.add_steps(kind.steps - 2)
        await program.start()

    threshold = kind.opening_tokens + ROOM_TOKENS
    runs = await run_twice(
        work, tmp_path, threshold=threshold, variables=lambda _: models[0].program.variables()
    )
    runs.check_saving()

    model, program = models[0], models[0].program
    async with runs.direct:
        await program.go_on(model)
    runs.replay = await replayed(runs.home, "--config", tmp_path / "pleat.toml", **program.variables())
    paid = [received for received in runs.direct.calls if received.usage]
    purposes = set(model.purposes.values())
    assert paid == runs.direct.calls and not model.pending and not model.subtask
    assert ("sub-agent" in purposes, "summary" in purposes) == (
        bool(kind.delegation),
        "summary" in dict(kind.side_calls),
    )
    runs.check_books(kind.name, lambda received: model.purposes[received.number] in kind.unlogged)
    check_histories(program, paid)
