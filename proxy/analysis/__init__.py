"""`pleat analyze`: what a finished run did, and what that cost."""
