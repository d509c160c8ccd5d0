"""What happens on a miss. Start at `driver.py`, which calls each stage in turn."""
