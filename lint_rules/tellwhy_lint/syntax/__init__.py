"""Python, TypeScript and JavaScript, read into one language-neutral form."""
