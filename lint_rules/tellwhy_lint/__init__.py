"""The guardrails: `tellwhy lint` for Python, TypeScript and JavaScript."""
