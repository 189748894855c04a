"""What the methods share: their base classes, and the tap through which they change a step."""
