"""Changes inside a body: finding their sites, compiling the result, and judging it."""
