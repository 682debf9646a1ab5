"""The linter's promises, checked on what was really recorded."""
