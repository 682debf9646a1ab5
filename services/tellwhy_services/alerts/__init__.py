"""Pure rules for incidents and dark accounts, and in `watch`, the one job that applies them."""
