"""Users' files of rows and texts, read the same way under every verb."""
