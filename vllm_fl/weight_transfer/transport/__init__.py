"""How the bytes travel. Both sides use it."""
