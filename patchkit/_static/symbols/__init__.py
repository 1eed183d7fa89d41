"""What a name refers to, followed across the files of a package."""
