"""The side that sends weights."""
