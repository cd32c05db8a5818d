"""The rule for which run a job joins, and whose name, config and status a run has."""
