"""One object for each wire protocol, and server-sent events."""
