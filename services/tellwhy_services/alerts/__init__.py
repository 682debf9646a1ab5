"""Pure rules for incidents and dark accounts, and in `watch`, the one job that applies them.

Incidents, in the order of the data:

- `counts` sums each model's calls for each minute.
- `symptoms` splits such a minute into hits (calls that failed, or were slow) and misses.
- `cusum` adds those up to a score for each symptom, and `model` keeps one model's scores.
- `detector` opens, widens and resolves an `incident` from one connection's scores.

Dark accounts:

- `activity` keeps an account's latest successes, and a streak (`streaks`) for each failing work.
- `dark` decides which streaks are dark, and `announcing` when that raises an event.
"""
