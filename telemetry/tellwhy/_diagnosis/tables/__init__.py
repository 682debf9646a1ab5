"""The built-in rules. They are tried in order: `codes`, then `wording`, then `statuses`."""
