"""What the firmware of every node answers: subnet management, performance counters and traps."""
