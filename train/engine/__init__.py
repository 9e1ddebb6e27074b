"""What runs under a Session: its memory, and plans bound to it."""
