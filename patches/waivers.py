"""Shared ``waive`` values: why it does not matter if vLLM changes the code that is replaced."""

NEVER_RUNS = {"body-changed": "Whatever it does is meant not to run here."}
ANSWER_IS_OURS = {"body-changed": "The answer for our platform does not depend on vLLM's."}
