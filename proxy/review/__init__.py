"""`pleat analyze` and `pleat handoff`: what a finished run did, and how to take it up afresh."""
