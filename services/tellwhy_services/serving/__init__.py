"""Sockets, signals and processes for `tellwhy serve`."""
