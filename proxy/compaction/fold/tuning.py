"""The fitted numbers of folding. A change to any of them changes what new checkpoints hold.

How large a checkpoint may be is set in `policy`, and how a digest spends its share in `digest`.
"""

# Shrinking a checkpoint that is over its limit

LEAST_USEFUL_TOKENS = 60
"""A smaller summary, digest or share of the user's words says nothing, so it is dropped."""
SHRINK_MARGIN_TOKENS = 30
"""Taken off beyond the excess, since a part comes out only roughly at its budget."""
SHRINK_TO_PERCENT = 90
"""Each try leaves a part at most this much of its budget, so that a small excess takes few tries."""
HALVE_ABOVE_TURNS = 8
"""More kept turns than this are halved and not dropped one by one, since each try writes a whole draft."""

# Clipping, when even the smallest checkpoint is over the window

CLIPPED_SHARE = 0.9
"""How much of the room a clipped prompt fills, so that the next turn has room too."""
CHECKPOINT_ONE_IN = 6
"""The checkpoint gets one token in this many of a clipped prompt. The rest is for the newest turn."""
LEAST_CAP_TOKENS = 40
"""The shortest that a text is clipped to. The mark of the clipping takes about 16 of these."""
CAP_SEARCH_STEPS = 9
"""Bisections in the search for the loosest cap. Each writes a draft; nine come within 0.2% of the room."""

# The user's earlier messages, and instructions

LABEL_TOKENS = 24
"""What the label before each takes, with the ends of the fences around it."""
FEW_REPEATS = 5
"""So many repeated messages all keep their places. Of more, each text stands once."""
RULE_TOKENS = 100
"""Up to this size a system message of unknown kind is more likely a rule than a hook's output."""
RECURRING_MESSAGES = 4
"""This many longer system messages with the same first words are a client's notes."""
RECURRING_RULES = 16
"""The same for short ones, such as "New rule: ...", which people do write several times."""
BURYING_TOKENS = 1000
"""After this much of files and details, the model is reminded of the user's latest message."""
REPEATED_TOKENS = 250
"""Up to this size, by the message itself."""
SHORT_MESSAGE_TOKENS = 400
"""Up to this size a message may well be a rule or a correction, so its place counts and not its length."""
LATE_MESSAGES_PER_EARLY = 4
"""The first messages set the rules and the last say where things stand. They are taken in this ratio."""
MESSAGE_EXCERPT_TOKENS = 100
"""What stays of a message that does not fit: its start and end, where the request around a paste stands."""
