"""Plans: compile once, report the workspace, run many times."""
