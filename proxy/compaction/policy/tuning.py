"""The policy's fitted constants, each with its reason. docs/savings.md says how they are measured."""

# When to start a summary
PREPARE_SHARE = 0.75
"""Of a limit. From here on a summary is written, so that it is ready when the limit is reached."""
EARLIEST_SHARE = 0.5
"""Of a limit. A summary begun before this would miss too much of what it is to replace."""
LEAD_CALLS = 10
"""About how many calls an agent makes while a summary is being written."""
WORTH_SUMMARIZING_TOKENS = 400
"""A summary of less new history than this would be about as long as that history."""
SUMMARY_DUE_SHARE = 0.6
"""Of the history. Until the last summary misses this much, compacting for money buys no new one."""
STALE_SUMMARY_SHARE = 2 / 3
"""Of the prompt. Up to this, the digest covers what a ready summary does not."""

# When to compact
LEAST_ROOM_SHARE = 0.1
"""Of a limit. With less left for the conversation, meeting the limit would take a compaction a call."""
MOST_STAKED_SHARE = 0.18
"""Of the bill so far. A run may end right after its first compaction, which must then have cost little."""
WORTH_COMPACTING_SHARE = 0.97
"""Of the prompt. A checkpoint that is no smaller is not worth the loss of the cache."""
REST_TURNS = 5
"""For each checkpoint in a row that the provider has refused. Until then, only its own limits compact."""
SHORT_HISTORY_TOKENS = 2000
"""Below this, even a forced compaction would make the prompt longer."""
SMALL_PROMPT_TOKENS = 1000
"""Below this, neither prices nor growth have any bearing."""

# What a summary costs
SUMMARY_TOKENS = 1000
"""What a summary usually takes."""
TRANSCRIPT_SHARE = 0.4
"""Of a prompt. What is left of it as a transcript, once its long results are clipped."""

# How large a checkpoint is
LEAST_CHECKPOINT_TOKENS = 500
"""A smaller one holds nothing of use."""
MOST_CHECKPOINT_TOKENS = 40_000
"""More than this costs on every later call, and keeps little more of what is needed."""
MOST_OF_ROOM = 0.45
"""Of the room below the limit. A checkpoint that filled more would soon need another."""
MONEY_SHARE = 0.6
"""Of `keep_share`, for a compaction that no limit presses. More would work against its purpose."""
MOST_OF_REMOVABLE = 0.75
"""A checkpoint grows beyond its share for what is in use, but no further. A larger one would never pay."""

# What forgetting costs
UNSUMMARIZED_SHARE = 0.4
"""Of a summary's price. Without a summarizer, what a summary would have kept is lost, and that costs too."""
REREAD_TOKENS = 500
"""What an agent reads to get one definition back, beyond what a checkpoint would have had to carry."""
REREAD_REPLY_TOKENS = 200
"""What it writes to ask for that, reasoning included."""
