"""What manages a subnet."""
