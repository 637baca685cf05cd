"""What the log of reads is built from."""
