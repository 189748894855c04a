"""The process that the code runs in: its device, ranks, random state, progress and Lightning."""
