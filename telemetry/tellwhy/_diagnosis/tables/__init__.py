"""The built-in rules: first `codes`, then `wording` in the concepts of `vocabulary`."""
