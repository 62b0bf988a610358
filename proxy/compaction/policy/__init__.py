"""When to compact, and how large the checkpoint may be. Plain functions of sizes and prices."""
