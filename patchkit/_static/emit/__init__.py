"""Writes starter declarations for the hand-made patches that an audit found."""
