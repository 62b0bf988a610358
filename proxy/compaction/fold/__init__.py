"""Make a checkpoint: where to cut, what stands in for the folded turns, and how to make it fit."""
