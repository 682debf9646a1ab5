"""What `tellwhy demo` runs on: the real services in a folder of their own, and a day of data."""
