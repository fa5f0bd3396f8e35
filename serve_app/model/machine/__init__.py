"""What this machine has to offer. Importing it needs no torch."""
