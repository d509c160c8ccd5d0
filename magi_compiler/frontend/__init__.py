"""What is decorated, and how each call of it runs."""
