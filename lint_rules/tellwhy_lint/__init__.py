"""The guardrails for Python, TypeScript and JavaScript. This package installs alone."""
