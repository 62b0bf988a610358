"""An agent as the OpenAI Agents SDK's users write them. It knows nothing of Pleat."""

import subprocess
import sys

from agents import Agent, Runner, function_tool


@function_tool
def bash(command: str) -> str:
    """Run a shell command."""
    return subprocess.run(command, shell=True, capture_output=True, text=True, check=True).stdout


agent = Agent(name="worker", instructions="Do the task with the shell.", model="gpt-4o", tools=[bash])
print(Runner.run_sync(agent, sys.argv[1], max_turns=100).final_output)
