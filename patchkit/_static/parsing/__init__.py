"""What one Python file says, taken alone."""
