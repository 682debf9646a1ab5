"""What spans files: which files there are, what imports what, and imported constants."""
