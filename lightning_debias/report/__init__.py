"""Tables for people, made from plain results."""
