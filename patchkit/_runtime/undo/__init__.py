"""What each changed attribute held and which patches lie on it, so that any can be taken back."""
