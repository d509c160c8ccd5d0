"""What is known of other libraries. It serves as hints, which the guards still check."""
