"""The side that receives weights: vLLM's front end, engine core and workers."""
