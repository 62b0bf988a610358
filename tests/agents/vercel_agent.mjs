// An agent as the Vercel AI SDK's users write them. It knows nothing of Pleat.
import { execSync } from "node:child_process";
import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, tool } from "ai";
import { z } from "zod";

const bash = tool({
  description: "Run a shell command.",
  inputSchema: z.object({ command: z.string() }),
  execute: async ({ command }) => execSync(command, { encoding: "utf8" }),
});
const result = await generateText({
  model: openai("gpt-5.2"),
  instructions: "Do the task with the shell.",
  prompt: process.argv[2],
  tools: { bash },
  stopWhen: stepCountIs(100),
});
console.log(result.text);
