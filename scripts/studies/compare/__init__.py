"""The study of off-policy evaluation. `tasks` says how to add a task."""
