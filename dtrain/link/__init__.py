"""The datalink: messages, the journal, and the socket that serves it. Nothing here imports torch."""
