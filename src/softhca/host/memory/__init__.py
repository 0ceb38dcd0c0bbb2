"""A program's memory: reaching it, checking it for a registration, and keeping the effect of pinning."""
