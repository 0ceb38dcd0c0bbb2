"""What packets look like."""
