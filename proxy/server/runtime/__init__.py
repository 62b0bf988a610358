"""The process, its sockets and its connections."""
