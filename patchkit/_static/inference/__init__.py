"""What an expression in a plugin stands for, as far as annotations and assignments show it."""
