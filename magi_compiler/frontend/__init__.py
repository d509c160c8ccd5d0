"""From a decorated target to a variant that can run the call."""
