"""What a run tells its user: the console, the metrics and profiles."""
