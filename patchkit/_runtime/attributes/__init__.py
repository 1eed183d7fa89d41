"""One attribute or mapping entry: reading it, writing it, and building what goes into it."""
