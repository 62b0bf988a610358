"""The fitted numbers of the digest. docs/savings.md says how they are measured."""

MOST_ANSWERS_SHARE = 0.5
"""Of a digest, for the agent's latest answers. They come first, and then the definitions that are in use."""
LEAST_REST_SHARE = 0.4
"""Of what the answers leave, for all else: above all the older dialogue."""

# Shares of the rest. What a part does not need goes to more excerpts, and what they leave to the outline.

DIALOGUE_SHARE = 0.56
STEPS_SHARE = 0.2
STATE_SHARE = 0.08
PASSAGES_SHARE = 0.05
SIGNATURES_SHARE = 0.05
NAMES_SHARE = 0.05
IDS_SHARE = 0.01
LAST_RESORTS_FROM_TOKENS = 1500
"""A smaller digest has no room for first lines of definitions."""
FIRST_TOKENS = 350
"""Steps, state, passages and ids may each take this much, or a good part of a smaller digest."""

# The outline

RECENT_ANSWERS = 6
"""These are kept whole before all else: "the second one" refers to them."""
LONGEST_ANSWER_CHARS = 24_000
LONGEST_THOUGHT_CHARS = 700
"""Agents that write commands in their prose think aloud on every turn, which is no part of the dialogue."""
SHORT_ANSWER_CHARS = 420
SHORT_REMARK_CHARS = 200
REPORT_CHARS = (4000, 1000)
"""A sub-agent's report at its longest and shortest. Its start and its end have the conclusion."""
DETAILED_STEPS_SHARE = 0.7
"""Of the steps' budget, when not every step can have a line. The rest is for runs of older steps."""
SHORTEST_RUN_TURNS = 5
NAMES_IN_RUN = 4

# Working files and outputs

RECENT_TOKENS = 4000
"""The scale of ages: how much history may follow a text before it begins to count as old."""
SMALL_REST_TOKENS = 500
"""A file is completed when no more than this is missing."""
LEAST_EXCERPT_TOKENS = 25
"""Less of a longer text is a stray line, which costs as much again for its title."""
IN_STEP_LINE_CHARS = 130
"""A step's line shows a shorter output whole."""
SCRIPT_CHARS = 400
"""A shorter command is written again sooner than copied."""
WEIGHTS = {
    "file": -2.75,
    "output": -4.0,
    "bulk_reads": 1.1,  # an agent that reads many files at once edits them without another look
    "current": 0.6,  # its file was seen since the user last spoke
    "script": -1.0,  # its file was written to be run
    "edits": 0.25,  # of its file: how often and how lately
    "mentions": 0.2,  # of its file, by the user or the agent
    "size": -0.1,  # of its file or output
    "age": -0.38,  # since anything of that was last seen
    "written": 1.05,  # the agent wrote some of it
    "top": 0.25,  # imports
    "length": -0.45,
    "asked": 0.2,  # words of the task and the latest requests
    "discussed": 0.45,  # words of the agent's latest remarks
}
"""A definition's score is e to the weighted sum of its features.

They are from a Poisson regression, drawn towards plain guesses, of the definitions that later edits quoted.
"""
WORKING_SCORE = 0.155
"""From this score on a definition is in use, and the policy waits until a checkpoint can hold it."""
LEAST_RELEVANCE = 0.25
"""About one word of the request that few other sentences have."""

# What the policy is told that a digest needs

NEEDED_REST_TOKENS = 3200
"""Beside the working files and the latest answers. With less, the outline gets too coarse to follow."""
