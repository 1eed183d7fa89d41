"""Takes each planned patch from pending to applied, skipped or failed."""
