"""The gateway, the inspector, their store, the worker and the `tellwhy` command."""
