"""What a target tells of itself as it runs: counts, progress, dumps and the log of shapes."""
