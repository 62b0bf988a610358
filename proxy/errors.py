"""The one exception that is meant for people."""


class UserError(Exception):
    """Something the user can fix. Its text names the cause and the fix, and is shown without a traceback."""
