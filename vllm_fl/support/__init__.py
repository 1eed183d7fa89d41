"""What vllm-fl supports, what it refuses, and how a refusal reaches the user."""
