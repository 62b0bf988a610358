"""Have a model summarize the folded turns, in the background."""
