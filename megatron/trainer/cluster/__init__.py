"""A process as one rank: meeting the others, its device and links, signals, and ending together."""
