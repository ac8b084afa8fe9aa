"""What a run shows and records: the terminal and the run's folder."""
