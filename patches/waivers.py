"""Shared ``waive`` values: reasons why a change to the code that a patch replaces
does not matter.
"""

NEVER_RUNS = {"body-changed": "Whatever it does is meant not to run here."}
ANSWER_IS_OURS = {"body-changed": "The answer for our platform does not depend on vLLM's."}
