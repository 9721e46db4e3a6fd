"""Numbers stored in few bits."""
