"""An agent as the OpenAI Agents SDK's users write them. It knows nothing of Pleat.

After the task come any options: `chained`, `socket` and `retrying`.
"""

import subprocess
import sys

from agents import Agent, Runner, function_tool, set_default_openai_responses_transport
from agents.retry import ModelRetrySettings, retry_policies


@function_tool
def bash(command: str) -> str:
    """Run a shell command."""
    return subprocess.run(command, shell=True, capture_output=True, text=True, check=True).stdout


task, *options = sys.argv[1:]
if "socket" in options:
    set_default_openai_responses_transport("websocket")
agent = Agent(name="worker", instructions="Do the task with the shell.", model="gpt-4o", tools=[bash])
if "retrying" in options:
    agent.model_settings.retry = ModelRetrySettings(max_retries=6, policy=retry_policies.provider_suggested())
result = Runner.run_sync(agent, task, max_turns=100, auto_previous_response_id="chained" in options)
print(result.final_output)
