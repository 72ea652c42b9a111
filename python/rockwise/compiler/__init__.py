"""From the text of IR to a binary."""
