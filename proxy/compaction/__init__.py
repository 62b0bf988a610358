"""When to compact, where to cut, and what stands in for the folded turns."""
