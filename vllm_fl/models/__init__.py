"""Whole models: corrections to vLLM's, and checks on their loading and on later changes."""
